"""The base class of exact conditioners, which give moments and marginals as well as cdfs."""

from abc import abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from revgen.systems.batching import VectorConditioner


class Moments(NamedTuple):
    """E[U | x_next] with shape (..., m), and Cov(U | x_next) with shape (..., m, m)."""

    mean: Tensor
    cov: Tensor


class Posterior(VectorConditioner):
    """The true distribution of u given x_next, which has the shape (..., n)."""

    def log_marginal(self, x_next: Tensor) -> Tensor:
        """Return log p'(x_next), the log density of the next state."""
        return self.by_rows(self._log_marginal, x_next)

    def cumulant(self, x_next: Tensor, t: Tensor) -> Tensor:
        """Return the cumulant generating function log E[exp(t . U) | x_next], for t (..., m)."""
        return self.by_rows(self._cumulant, x_next, t=t)

    def moments(self, x_next: Tensor) -> Moments:
        """Return the mean and the covariance of U given x_next."""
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
