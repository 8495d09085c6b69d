"""A change of variables from a state x to coordinates t in which its density is easy to tabulate.

In t the support is unbounded, and a power-law tail has a linear log density. An entry with one
bound uses the logarithm of its distance from that bound, and an entry with two uses the logit. Any
other entry uses an asinh, which is linear near the centre and logarithmic further out. In each case
t is 0 at the median and is measured in spreads.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from revgen.systems.laws import median_and_spread

LINEAR_SPREADS = 12
TINY = 1e-300


class Coordinates:
    """The elementwise map between x and t, fitted to a sample of x and its bounds (2, n).

    Attributes:
        limits: The range of t, (2, n), in which float64 still resolves a density well.
    """

    def __init__(self, sample: Tensor, bounds: Tensor) -> None:
        self.bounds, self.has_end = bounds, bounds.isfinite()
        self.ends, self.bounded = bounds.where(self.has_end, 0), self.has_end.any(0)
        self.centre, self.spread = median_and_spread(self._unbounded(sample))
        (middle, spread), extremes = median_and_spread(sample), torch.stack(sample.aminmax(dim=0))
        near = (1e-7 * (middle - self.ends).abs()).minimum(1e-4 * (extremes - self.ends).abs())
        near = near.maximum(1e-8 * self.ends.abs()).clamp(min=1e-30 * spread)
        far = (10 * (extremes - middle).abs()).clamp(1e5 * spread, 1e9 * spread)
        outward = sample.new_tensor([[-1], [1]])
        self.limits = self.to_t(
            (self.ends - outward * near).where(self.has_end, middle + outward * far)
        )

    def to_t(self, x: Tensor) -> Tensor:
        """Map rows x to t."""
        y = (self._unbounded(x) - self.centre) / self.spread
        return y.where(self.bounded, LINEAR_SPREADS * (y / LINEAR_SPREADS).asinh())

    def to_x(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """Map rows t to x, and also return log dx/dt for each entry."""
        (low, high), (has_low, has_high) = self.ends, self.has_end
        stretched = t / LINEAR_SPREADS
        y = self.centre + self.spread * t.where(self.bounded, LINEAR_SPREADS * stretched.sinh())
        x, log_slope = y, stretched.cosh().log()
        between = (high - low).log() + F.logsigmoid(y) + F.logsigmoid(-y)
        for case, value, slope in (
            (has_low, low + y.exp(), y),
            (has_high, high - (-y).exp(), -y),
            (has_low & has_high, low.lerp(high, y.sigmoid()), between),
        ):
            x, log_slope = value.where(case, x), slope.where(case, log_slope)
        return x, log_slope + self.spread.log()

    def _unbounded(self, x: Tensor) -> Tensor:
        """Apply the logarithm or the logit to the entries that have bounds."""
        if not self.bounded.any():
            return x
        above, below = (
            gap.clamp(min=TINY).log() * used
            for gap, used in zip((x - self.ends[0], self.ends[1] - x), self.has_end, strict=True)
        )
        return (above - below).where(self.bounded, x)
