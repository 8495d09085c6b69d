"""The diffusion (1) in terms of noise levels, and the schedule of those levels."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from revgen.settings import StepSettings

DEFAULT_STEPS = StepSettings.steps


@dataclass(frozen=True)
class Diffusion:
    """Process (1), x_next = sqrt(1 - eps) x + sqrt(eps) u, from noise level s up to t.

    The state at level t is (x_0 + t n) / sqrt(1 + t^2), with n standard normal. Levels fix the
    step better than eps does, which rounds to 1 in the long steps taken here.

    Attributes:
        s, t: 0 <= s < t. Floats, or tensors that broadcast against the state.
    """

    s: Any
    t: Any

    @property
    def eps(self) -> Any:
        """The share of the next state's variance that is new noise."""
        return (self.t**2 - self.s**2) / (1 + self.t**2)

    @property
    def decay(self) -> Any:
        """sqrt(1 - eps)."""
        return ((1 + self.s**2) / (1 + self.t**2)) ** 0.5

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        """x_next = f(x, u)."""
        return self.decay * x + self.eps**0.5 * u

    def undo(self, x_next: Tensor, u: Tensor) -> Tensor:
        """x = g(x_next, u)."""
        return (x_next - self.eps**0.5 * u) / self.decay


@dataclass(frozen=True)
class Schedule:
    """Noise levels: log-uniform from `lowest` towards `knee`, then opening up to `highest`."""

    lowest: float
    knee: float
    highest: float

    def __post_init__(self) -> None:
        if not 0 < self.lowest <= self.knee <= self.highest < math.inf:
            raise ValueError(f"noise levels must rise, unlike {self}")

    def __call__(self, time: Tensor) -> Tensor:
        """The level at each time in [0, 1]. A chain of K steps visits the times k / K."""
        opening = (1 - time**8).rsqrt()
        return (self.lowest * (self.knee / self.lowest) ** time * opening).clamp(max=self.highest)
