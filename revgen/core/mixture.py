"""The monotone function that a network predicts: the cdf of a Gaussian mixture."""

from dataclasses import dataclass

import torch
from torch import Tensor

from revgen.core import cuda, inverse, normal
from revgen.core.walk import with_gradient


@dataclass(frozen=True)
class Mixture:
    """Independent scalar distributions, each with the cdf F(u) = sum_j w_j Phi((u - m_j) / s_j).

    For values of shape (...), the parameters must broadcast to (K, ...). The component axis comes
    first, so that sums over it add contiguous rows. Use float32 or float64.

    Attributes:
        log_weight: log w, with sum_j w_j = 1.
        mean: m.
        scale: s > 0.
    """

    log_weight: Tensor
    mean: Tensor
    scale: Tensor

    def log_prob(self, u: Tensor) -> Tensor:
        """Return the log density, log F'(u), elementwise."""
        e = (u - self.mean) / self.scale
        return (self.log_weight + normal.log_pdf(e) - self.scale.log()).logsumexp(0)

    def encode(self, u: Tensor) -> Tensor:
        """Return z = Phi^-1(F(u)). Using the smaller of F and 1 - F keeps both tails accurate."""
        e = (u - self.mean) / self.scale
        lower = (self.log_weight + torch.special.log_ndtr(e)).logsumexp(0)
        upper = (self.log_weight + torch.special.log_ndtr(-e)).logsumexp(0)
        return normal.quantile_of_sides(lower, upper)

    def decode(self, z: Tensor) -> Tensor:
        """Solve Phi^-1(F(u)) = z for u. Twice differentiable in z and in the parameters."""
        *parameters, spread = torch.broadcast_tensors(self.log_weight, self.mean, self.scale, z)
        if len(spread) == 1:
            return parameters[1][0].addcmul(parameters[2][0], z)
        solve = kernels.solve if (kernels := cuda.kernels(spread)) else inverse.solve
        with torch.no_grad():
            rows = [p.contiguous().view(len(p), -1) for p in parameters]
            u = solve(spread[0].contiguous().view(-1), *rows).view(spread.shape[1:])
        tracked = torch.is_grad_enabled() and any(p.requires_grad for p in (*parameters, z))
        return with_gradient(self, u, z, orders=2) if tracked else u
