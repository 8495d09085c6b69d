"""The closed-form reversal of a linear system whose state and noise are Gaussian mixtures.

For each pair of a state component and a noise component, (x_next, u) is jointly Gaussian with some
mean (M, nu) and Cholesky factor [[P, 0], [B, L]]. Then x_next has the factor P, and u given x_next
has the mean nu + B P^-1 (x_next - M) and the factor L. The joint factor is computed by a QR
decomposition, which avoids forming covariances and the cancellation that comes with that.
"""

import torch
from torch import Tensor

from revgen.core import normal
from revgen.core.mixture import Mixture
from revgen.core.walk import Groups, Law
from revgen.systems.batching import VectorConditioner
from revgen.systems.exact.posterior import Moments, Posterior
from revgen.systems.forward import LinearSystem
from revgen.systems.laws import Gaussians

CHUNK_ENTRIES = 2**18


def triangular(factor: Tensor) -> Tensor:
    """Return the Cholesky factor of A A^T, for a matrix A = `factor` (..., n, k) of rank n."""
    lower = torch.linalg.qr(factor.mT).R.mT
    return lower * lower.diagonal(0, -2, -1).sign()[..., None, :]


def joint(system: LinearSystem, state: Gaussians, noise: Gaussians) -> Gaussians:
    """Return the Gaussian mixture of the concatenated vector (x_next, u)."""
    pairs = torch.cartesian_prod(*(torch.arange(len(law.mean)) for law in (state, noise)))
    (i, j), (n, m) = pairs.T, system.G.shape
    from_x = torch.cat([system.F, system.F.new_zeros(m, n)])
    from_u = torch.cat([system.G, torch.eye(m).to(system.G)])
    return Gaussians(
        state.log_weight[i] + noise.log_weight[j],
        state.mean[i] @ from_x.T + noise.mean[j] @ from_u.T,
        triangular(torch.cat([from_x @ state.tril[i], from_u @ noise.tril[j]], 2)),
    )


def entry_by_entry(log_weight: Tensor, mean: Tensor, tril: Tensor) -> Groups[Law, None]:
    """Yield the distribution of each entry of a Gaussian mixture, given the entries before it.

    The batch axis is last: log_weight is (K, N), mean is (K, m, N) and tril is (K, m, m, N or 1).
    """
    for i in range(mean.shape[1]):
        scale = tril[:, i, i]
        u = yield (..., i), Mixture(log_weight.log_softmax(0), mean[:, i], scale)
        if i + 1 < mean.shape[1]:
            e = (u - mean[:, i]) / scale
            log_weight = log_weight + normal.log_pdf(e) - scale.log()
            mean = mean + tril[:, :, i] * e[:, None]


class ClosedForm(Posterior):
    """The conditional of a Gaussian mixture's last m entries, u, given its first n, x_next.

    Attributes:
        next_state: The marginal distribution of x_next.
    """

    def __init__(self, law: Gaussians, n: int) -> None:
        self.n, self.m = n, law.mean.shape[1] - n
        self.chunk = max(1, CHUNK_ENTRIES // law.mean.numel())
        self.next_state = Gaussians(law.log_weight, law.mean[:, :n], law.tril[:, :n, :n])
        self.mean, self.gain = law.mean[:, n:, None], law.tril[:, n:, :n]
        self.tril = law.tril[:, n:, n:]

    def groups(self, x_next: Tensor) -> Groups[Law, None]:
        return entry_by_entry(*self._components(x_next), self.tril[..., None])

    def _components(self, x_next: Tensor) -> tuple[Tensor, Tensor]:
        """Return the components' unnormalised log weights (K, N) and means (K, m, N) at x_next."""
        whitened, log_weight = self.next_state.whiten(x_next)
        return log_weight, self.mean + self.gain @ whitened

    def _log_marginal(self, x_next: Tensor) -> Tensor:
        return self.next_state.log_prob(x_next)

    def _cumulant(self, x_next: Tensor, t: Tensor) -> Tensor:
        log_weight, mean = self._components(x_next)
        each = (mean * t.T + (self.tril.mT @ t.T).square() / 2).sum(1)
        return (log_weight.log_softmax(0) + each).logsumexp(0)

    def _moments(self, x_next: Tensor) -> Moments:
        """Apply Lemma 18: the covariance within the components plus that between them."""
        log_weight, means = self._components(x_next)
        weight = log_weight.softmax(0)
        mean = (weight[:, None] * means).sum(0)
        within = torch.einsum("kn,kij->nij", weight, self.tril @ self.tril.mT)
        between = torch.einsum("kn,kin,kjn->nij", weight, means - mean, means - mean)
        return Moments(mean.T, within + between)


class MomentMatched(VectorConditioner):
    """The Gaussian with the true mean and covariance of u given x_next."""

    def __init__(self, truth: Posterior) -> None:
        self.truth, self.n, self.m, self.chunk = truth, truth.n, truth.m, truth.chunk

    def groups(self, x_next: Tensor) -> Groups[Law, None]:
        mean, cov = self.truth.moments(x_next)
        tril = torch.linalg.cholesky(cov).movedim(0, -1)
        return entry_by_entry(mean.new_zeros(1, len(mean)), mean.T[None], tril[None])
