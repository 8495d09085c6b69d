"""What v still depends on. Uniform v is necessary for a right step, and not sufficient.

Both measures correlate waves of v, cos(pi v) for its side and cos(2 pi v) for its size, with
something that it should be independent of, as `check_whiteness` does for vectors. A correlation
is taken within one group and one block, so that those of opposite signs cannot cancel.
"""

import math

import torch
from torch import Tensor

from revgen.images.codes import Trace
from revgen.networks import haar

WAVES = 2


class Dependence:
    """Moments of v, x_next and v's neighbours, in memory that does not grow with the images."""

    def __init__(self) -> None:
        self._state = self._neighbours = torch.zeros((), dtype=torch.float64, device="cpu")

    def add(self, trace: Trace) -> None:
        """Take in one batch."""
        angle = math.pi * torch.special.ndtr(trace.z)
        waves = torch.stack([angle.cos(), (2 * angle).cos()])  # (WAVES, N, blocks, C, H, W)
        levels, state, neighbours = haar.pyramid(trace.x_next), [], []
        for level, band, colours, place in haar.groups(trace.z.shape[2:]):
            v = waves[..., colours, place[0], place[1]]
            own, mean = (haar.crop(levels[level][b, ..., colours, :, :], place) for b in (band, 0))
            state.append(_moments(v, torch.stack([own, own.abs(), mean])))
            for axis in (-3, -2, -1):
                pairs = v.shape[axis] - 1
                neighbours.append(_moments(v.narrow(axis, 0, pairs), v.narrow(axis, 1, pairs)))
        self._state = self._state + torch.stack(state).cpu()
        self._neighbours = self._neighbours + torch.stack(neighbours).cpu()

    def on_state(self) -> Tensor:
        """Lemma 1: v is independent of x_next. The strongest correlation of each block, (blocks,).

        It is with the same coefficient of x_next, its magnitude, or the mean of x_next around it.
        """
        return _correlations(self._state).amax((1, 2))

    def within_groups(self) -> Tensor:
        """The correlation of adjacent entries of a group, in side and in size: (blocks, WAVES).

        The model takes these entries to be independent, so training cannot remove all of it.
        """
        return _correlations(self._neighbours).diagonal(dim1=1, dim2=2)


def _moments(a: Tensor, b: Tensor) -> Tensor:
    """Sums of products of (1, a, b), from variables (A or B, N, blocks, ...): (blocks, K, K)."""
    rows = torch.cat([torch.ones_like(a[:1]), a, b]).movedim(2, 0).flatten(2).double()
    return rows @ rows.mT


def _correlations(moments: Tensor) -> Tensor:
    """The root mean square over groups (G, blocks, K, K), weighted by size: (blocks, WAVES, B).

    Chance alone gives r^2 a mean of 1 / count, which is taken off.
    """
    count, sums = moments[..., :1, :1], moments[..., 1:, :1]
    covariance = moments[..., 1:, 1:] - sums * sums.mT / count
    variance = covariance.diagonal(dim1=-2, dim2=-1)[..., None]
    squares = (covariance**2 / (variance * variance.mT))[..., :WAVES, WAVES:]
    excess = (count * squares - 1).nan_to_num(0, 0, 0)  # of a constant, or of no entries
    return (excess.sum(0) / count.sum(0).clamp(min=1)).clamp(min=0).sqrt()
