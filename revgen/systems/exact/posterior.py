"""What every exact conditioner knows of the law of u given x_next, beside its cdfs."""

from abc import abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from revgen.systems.batching import VectorConditioner


class Moments(NamedTuple):
    """E[U | x_next], (..., m), and Cov(U | x_next), (..., m, m)."""

    mean: Tensor
    cov: Tensor


class Posterior(VectorConditioner):
    """The true law of u given x_next (..., n)."""

    def log_marginal(self, x_next: Tensor) -> Tensor:
        """log p'(x_next), the density of the next state."""
        return self.by_rows(self._log_marginal, x_next)

    def cumulant(self, x_next: Tensor, t: Tensor) -> Tensor:
        """log E[exp(t . U) | x_next], for t (..., m)."""
        return self.by_rows(self._cumulant, x_next, t=t)

    def moments(self, x_next: Tensor) -> Moments:
        """The mean and the covariance of U given x_next."""
        both = self.by_rows(lambda x: _stacked(self._moments(x)), x_next)
        return Moments(both[..., 0], both[..., 1:])

    @abstractmethod
    def _log_marginal(self, x_next: Tensor) -> Tensor: ...

    @abstractmethod
    def _cumulant(self, x_next: Tensor, t: Tensor) -> Tensor: ...

    @abstractmethod
    def _moments(self, x_next: Tensor) -> Moments: ...


def _stacked(moments: Moments) -> Tensor:
    return torch.cat([moments.mean[..., None], moments.cov], -1)
