"""The Gaussian forward process, written in terms of noise levels, and the schedule of those.

A noise level is the sigma of the diffusion literature: the standard deviation of the noise that has
been added to the clean x_0, before any rescaling.
"""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from revgen.settings import StepSettings

DEFAULT_STEPS = StepSettings.steps


@dataclass(frozen=True)
class Diffusion:
    """One forward step, x_next = sqrt(1 - eps) x + sqrt(eps) u, from noise level s up to t.

    This is process (1) of the paper. The state at noise level t is (x_0 + t n) / sqrt(1 + t^2),
    with n standard normal. The step is stored as s and t because eps rounds to 1 in long steps.

    Attributes:
        s, t: The noise levels, with 0 <= s < t. Floats, or tensors that broadcast against x.
    """

    s: Any
    t: Any

    @property
    def eps(self) -> Any:
        """The fraction of the next state's variance that is new noise."""
        return (self.t**2 - self.s**2) / (1 + self.t**2)

    @property
    def decay(self) -> Any:
        """The factor on x, sqrt(1 - eps)."""
        return ((1 + self.s**2) / (1 + self.t**2)) ** 0.5

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        """Apply the step: x_next = f(x, u)."""
        return self.decay * x + self.eps**0.5 * u

    def undo(self, x_next: Tensor, u: Tensor) -> Tensor:
        """Recover x = g(x_next, u)."""
        return (x_next - self.eps**0.5 * u) / self.decay


@dataclass(frozen=True)
class Schedule:
    """The noise level as a function of a time from 0 (least noise) to 1 (most).

        sigma = min(highest, lowest (knee / lowest)^time / sqrt(1 - time^8))

    It rises geometrically from `lowest` towards `knee`, and shoots up to `highest` near time 1.
    """

    lowest: float
    knee: float
    highest: float

    def __post_init__(self) -> None:
        if not 0 < self.lowest <= self.knee <= self.highest < math.inf:
            raise ValueError(f"noise levels must rise, unlike {self}")

    def __call__(self, time: Tensor) -> Tensor:
        """The noise level at each time. A chain of K steps visits the times k / K."""
        opening = (1 - time**8).rsqrt()
        return (self.lowest * (self.knee / self.lowest) ** time * opening).clamp(max=self.highest)
