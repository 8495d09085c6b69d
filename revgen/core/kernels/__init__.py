"""Triton kernels in float32. Each computes the same as a function in plain torch or NumPy.

They avoid libdevice functions, so that Triton's interpreter can test them without a GPU.
"""

from revgen.core.kernels.mixture_inverse import solve
from revgen.core.kernels.philox import uniform

__all__ = ["solve", "uniform"]
