"""Whether the Triton kernels can be used. If not, plain torch computes the same results."""

import functools
import importlib.util
import warnings
from typing import Any

import torch
from torch import Tensor


def kernels(like: Tensor) -> Any:
    """Return `revgen.core.kernels` if it supports the device and dtype of `like`, or else None."""
    return _load(like.device) if like.is_cuda and like.dtype == torch.float32 else None


@functools.cache
def _load(device: torch.device) -> Any:
    """Import the kernels and try one, so that a broken Triton setup falls back with a warning."""
    if importlib.util.find_spec("triton") is None:  # For example, on Windows.
        return None
    try:
        from revgen.core import kernels

        ones = torch.ones(2, 1, dtype=torch.float32, device=device)
        kernels.solve(ones[0], (ones / 2).log(), ones, ones)
    except Exception as error:  # Triton also needs a C compiler and a recent GPU.
        warnings.warn(f"Triton does not work here, so sampling is slower: {error}", stacklevel=2)
        return None
    return kernels
