"""Tests of whether v is independent of the noisier state and of its own neighbours.

Uniform v is necessary for a correct reverse step, but not sufficient. Both tests use two "waves" of
v: cos(pi v) tells on which side of the median a value lies, and cos(2 pi v) how far from it. These
are correlated with what v should be independent of, as `check_whiteness` does for vectors. Each
correlation is taken within one group and one block, so that opposite signs cannot cancel.
"""

import math

import torch
from torch import Tensor

from revgen.images.codes import Trace
from revgen.networks import haar

WAVES = 2


class Dependence:
    """Running sums of products of v, x_next and v's neighbours. Their size is fixed."""

    def __init__(self) -> None:
        self._state = self._neighbours = torch.zeros((), dtype=torch.float64, device="cpu")

    def add(self, trace: Trace) -> None:
        """Add one batch to the sums."""
        angle = math.pi * torch.special.ndtr(trace.z)
        waves = torch.stack([angle.cos(), (2 * angle).cos()])  # (WAVES, N, blocks, C, H, W)
        pyramid, state, neighbours = haar.pyramid(trace.x_next), [], []
        for scale, band, colours, place in haar.groups(trace.z.shape[2:]):
            v = waves[..., colours, place[0], place[1]]
            own, mean = (haar.crop(pyramid[scale][b, ..., colours, :, :], place) for b in (band, 0))
            state.append(_gram(v, torch.stack([own, own.abs(), mean])))
            for axis in (-3, -2, -1):
                pairs = v.shape[axis] - 1
                neighbours.append(_gram(v.narrow(axis, 0, pairs), v.narrow(axis, 1, pairs)))
        self._state = self._state + torch.stack(state).cpu()
        self._neighbours = self._neighbours + torch.stack(neighbours).cpu()

    def on_state(self) -> Tensor:
        """The strongest correlation of v with x_next in each block, (blocks,). Lemma 1 says 0.

        v is compared with the same Haar coefficient of x_next, its magnitude, and its local mean.
        """
        return _correlations(self._state).amax((1, 2))

    def within_groups(self) -> Tensor:
        """The correlation of each wave between adjacent entries of a group: (blocks, WAVES).

        The model samples these entries independently, so training cannot remove all of it.
        """
        return _correlations(self._neighbours).diagonal(dim1=1, dim2=2)


def _gram(a: Tensor, b: Tensor) -> Tensor:
    """The Gram matrix (blocks, K, K) of the K variables (1, *a, *b), each (N, blocks, ...)."""
    rows = torch.cat([torch.ones_like(a[:1]), a, b]).movedim(2, 0).flatten(2).double()
    return rows @ rows.mT


def _correlations(gram: Tensor) -> Tensor:
    """Turn the groups' Gram matrices (G, blocks, K, K) into correlations (blocks, WAVES, B).

    Each is a root mean square over the groups, weighted by their sizes. Chance alone gives r^2 a
    mean of 1 / count, which is subtracted.
    """
    count, sums = gram[..., :1, :1], gram[..., 1:, :1]
    covariance = gram[..., 1:, 1:] - sums * sums.mT / count
    variance = covariance.diagonal(dim1=-2, dim2=-1)[..., None]
    squares = (covariance**2 / (variance * variance.mT))[..., :WAVES, WAVES:]
    excess = (count * squares - 1).nan_to_num(0, 0, 0)  # A constant or an empty group gives NaN.
    return (excess.sum(0) / count.sum(0).clamp(min=1)).clamp(min=0).sqrt()
