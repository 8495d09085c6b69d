"""Coordinates t for a state x, in which its support has no ends and a power law is a line.

An entry with a bound is measured by the logarithm of its distance from it, or by the logit between
two. Any other entry is measured evenly near its centre and geometrically further out. Either way
t is 0 at the median, and its unit is the spread.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from revgen.systems.laws import bulk

EVEN_SPREADS = 12
TINY = 1e-300


class Coordinates:
    """The map from x to t, entry by entry, given a sample of x and its bounds (2, n).

    Attributes:
        limits: The least and the greatest t (2, n) at which float64 still resolves a density well.
    """

    def __init__(self, sample: Tensor, bounds: Tensor) -> None:
        self.bounds, self.has_end = bounds, bounds.isfinite()
        self.ends, self.bounded = bounds.where(self.has_end, 0), self.has_end.any(0)
        self.centre, self.spread = bulk(self._unfolded(sample))
        (middle, spread), extremes = bulk(sample), torch.stack(sample.aminmax(dim=0))
        near = (1e-7 * (middle - self.ends).abs()).minimum(1e-4 * (extremes - self.ends).abs())
        near = near.maximum(1e-8 * self.ends.abs()).clamp(min=1e-30 * spread)
        far = (10 * (extremes - middle).abs()).clamp(1e5 * spread, 1e9 * spread)
        outward = sample.new_tensor([[-1], [1]])
        self.limits = self.place(
            (self.ends - outward * near).where(self.has_end, middle + outward * far)
        )

    def place(self, x: Tensor) -> Tensor:
        """t for rows x."""
        y = (self._unfolded(x) - self.centre) / self.spread
        return y.where(self.bounded, EVEN_SPREADS * (y / EVEN_SPREADS).asinh())

    def point(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """x and log dx/dt, entry by entry, for rows t."""
        (low, high), (has_low, has_high) = self.ends, self.has_end
        stretched = t / EVEN_SPREADS
        y = self.centre + self.spread * t.where(self.bounded, EVEN_SPREADS * stretched.sinh())
        x, log_slope = y, stretched.cosh().log()
        between = (high - low).log() + F.logsigmoid(y) + F.logsigmoid(-y)
        for case, value, slope in (
            (has_low, low + y.exp(), y),
            (has_high, high - (-y).exp(), -y),
            (has_low & has_high, low.lerp(high, y.sigmoid()), between),
        ):
            x, log_slope = value.where(case, x), slope.where(case, log_slope)
        return x, log_slope + self.spread.log()

    def _unfolded(self, x: Tensor) -> Tensor:
        if not self.bounded.any():
            return x
        above, below = (
            gap.clamp(min=TINY).log() * used
            for gap, used in zip((x - self.ends[0], self.ends[1] - x), self.has_end, strict=True)
        )
        return (above - below).where(self.bounded, x)
