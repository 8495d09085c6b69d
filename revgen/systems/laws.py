"""Distributions of states and noise, and an adapter for users' `torch.distributions`."""

import copy
import math
from typing import Any, cast

import torch
from torch import Tensor, distributions as D

from revgen.core import normal
from revgen.core.tensors import as_floats
from revgen.errors import RevgenError


def gaussian_mixture(weights: Any, means: Any, covs: Any) -> D.MixtureSameFamily:
    """Build the distribution sum_i weights_i N(means_i, covs_i) on R^n, in float64.

    Args:
        weights: (K,), proportional to the components' probabilities.
        means: (K, n), or (K,) for scalars.
        covs: (K, n, n), or (K,) variances for scalars.
    """
    named = {"weights": weights, "means": means, "covs": covs}
    weights, means, covs = (as_floats(*item).double() for item in named.items())
    shapes = ", ".join(str(tuple(x.shape)) for x in (weights, means, covs))
    means = means[:, None] if means.ndim == 1 else means
    covs = covs[:, None, None] if covs.ndim == 1 else covs
    if (
        means.ndim != 2
        or weights.shape != means.shape[:1]
        or covs.shape != (*means.shape, means.shape[1])
    ):
        raise RevgenError(
            f"weights, means and covs must have the shapes (K,), (K, n), (K, n, n), not {shapes}."
        )
    if (weights < 0).any() or not weights.sum() > 0:
        raise RevgenError(f"weights must be positive, but are {weights.tolist()}.")
    tril, failed = torch.linalg.cholesky_ex(covs)
    if failed.any() or (covs - covs.mT).abs().max() > 1e-6 * covs.abs().max():
        raise RevgenError("Each of covs must be symmetric and positive definite.")
    return D.MixtureSameFamily(
        D.Categorical(logits=weights.log()), D.MultivariateNormal(means, scale_tril=tril)
    )


class Gaussians:
    """A Gaussian mixture on R^n: log weights (K,), means (K, n), Cholesky factors (K, n, n)."""

    def __init__(self, log_weight: Tensor, mean: Tensor, tril: Tensor) -> None:
        self.log_weight, self.mean, self.tril = log_weight, mean, tril
        identity = torch.eye(mean.shape[1]).to(tril)
        self._inverse = torch.linalg.solve_triangular(tril, identity, upper=False)

    def whiten(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Standardise rows x (N, n) by each component.

        Returns:
            The whitened values (K, n, N), and log(weight * density) of each component, (K, N).
        """
        whitened = self._inverse @ (x.T - self.mean[..., None])
        peak = self.log_weight - self.tril.diagonal(0, 1, 2).log().sum(1)
        return whitened, peak[:, None] + normal.log_pdf(whitened).sum(1)

    def log_prob(self, x: Tensor) -> Tensor:
        """Return log p(x) for rows x."""
        return self.whiten(x)[1].logsumexp(0)


class VectorLaw:
    """A user's distribution, viewed as one on R^size. A batch of scalars means independent entries.

    Attributes:
        name: What to call it in error messages.
        gaussians: Its components if it is a Gaussian or a Gaussian mixture, or else None.
        bounds: The lower and upper bound of each entry's support, (2, size).
    """

    def __init__(self, name: str, law: D.Distribution) -> None:
        if not isinstance(law, D.Distribution):
            raise RevgenError(
                f"{name} must be a torch distribution, such as revgen.gaussian_mixture gives, "
                f"not a {type(law).__name__}."
            )
        law = _in_float64(law)
        self.name, self.law, self.shape = name, law, law.batch_shape + law.event_shape
        if len(self.shape) > 1:
            raise RevgenError(
                f"{name} must be over vectors, not over the shape {tuple(self.shape)}."
            )
        undeclared = type(law).support is D.Distribution.support
        self.support = cast(Any, D.constraints.real if undeclared else law.support)
        if self.support.is_discrete:
            raise RevgenError(f"{name} is discrete, but a reversal needs a density.")
        self.size, self.gaussians = self.shape.numel(), _as_gaussians(law)
        self.bounds = torch.stack([end.expand(self.size) for end in _bounds(law, self.support)])

    def sample(self, count: int) -> Tensor:
        """Draw rows (count, size) with torch's global generator."""
        try:
            return self.law.sample((count,)).reshape(count, self.size).cpu()
        except NotImplementedError:
            raise RevgenError(f"{self.name} cannot be sampled. Give it a `sample`.") from None

    def log_prob(self, x: Tensor) -> Tensor:
        """Return log p(x) for rows x, which is -inf outside the support."""
        if self.gaussians:
            return self.gaussians.log_prob(x)
        inside = _by_row(self.support.check(x.view(len(x), *self.shape))).all(1)
        inside &= ((self.bounds[0] <= x) & (x <= self.bounds[1])).all(1)
        try:
            terms = self.law.log_prob(x[inside].view(-1, *self.shape)) if inside.any() else x[:0]
        except (NotImplementedError, ValueError) as error:
            raise RevgenError(
                f"{self.name} needs a `log_prob` that works on all of its `support`."
            ) from error
        log_prob = _by_row(terms).sum(1).to(x)
        return x.new_full((len(x),), -math.inf).masked_scatter(inside, log_prob)


def median_and_spread(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's median, and a robust standard deviation from the 16% and 84% points."""
    low, middle, high = x.quantile(x.new_tensor([0.1587, 0.5, 0.8413]), 0)
    return middle, (high - low) / 2


def _in_float64(part: Any) -> Any:
    """Copy one of torch's own distributions, with its parameters in float64 on the CPU."""
    if isinstance(part, Tensor) and part.is_floating_point():
        return part.to("cpu", torch.float64)
    if isinstance(part, D.Distribution) and type(part).__module__.startswith("torch."):
        part = copy.copy(part)
        vars(part).update({name: _in_float64(value) for name, value in vars(part).items()})
    return part


def _bounds(law: Any, support: Any) -> tuple[Tensor, Tensor]:
    if type(law) is D.Independent:
        return _bounds(law.base_dist, support.base_constraint)
    ends = getattr(support, "lower_bound", -math.inf), getattr(support, "upper_bound", math.inf)
    low, high = (torch.as_tensor(end, dtype=torch.float64).detach() for end in ends)
    moves = law.transforms if type(law) is D.TransformedDistribution else []
    if moves and all(isinstance(move, D.AffineTransform) for move in moves):
        low, high = _bounds(law.base_dist, law.base_dist.support)  # torch reports all reals.
        for move in moves:
            low, high = move(low).detach(), move(high).detach()
    return low.minimum(high), low.maximum(high)


def _by_row(values: Tensor) -> Tensor:
    return values.unsqueeze(-1).flatten(1)


def _as_gaussians(law: Any) -> Gaussians | None:
    log_weight = torch.zeros(1, dtype=torch.float64)
    if type(law) is D.MixtureSameFamily and not law.batch_shape:
        log_weight = law.mixture_distribution.logits.log_softmax(0)
        law = law.component_distribution
    if type(law) is D.Independent:
        law = law.base_dist
    if type(law) not in (D.Normal, D.MultivariateNormal, D.LowRankMultivariateNormal):
        return None  # Subclasses too, since they may define another distribution.
    mean, used = law.mean.reshape(len(log_weight), -1), log_weight.isfinite()
    tril = law.scale.reshape_as(mean).diag_embed() if isinstance(law, D.Normal) else law.scale_tril
    tril = tril.reshape(*mean.shape, -1)
    return Gaussians(log_weight[used], mean[used], tril[used])
