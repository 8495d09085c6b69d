"""Tests of the paper's conditions on a reverse step. They can refute a reversal, not prove one.

In every check, `step` is one of revgen's reverse steps, an object with a method h(x_next, u), or
such a function itself, taking rows. `truth` is the step that `exact_reversal` gives for the same
system and initial distribution.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from revgen.core import normal
from revgen.core.chain import Chain, ReverseStep
from revgen.core.tensors import as_floats
from revgen.errors import RevgenError, check_integer
from revgen.systems import newton
from revgen.systems.exact.posterior import Posterior
from revgen.systems.simulation import Paths, seeded

FALSE_ALARM = 1e-4
"""The probability that a correct reversal fails `check_whiteness`."""
FREQUENCIES = 4


@dataclass(frozen=True)
class Check:
    """The result of a check. It is truthy if the statistic is within the limit."""

    what: str
    statistic: float
    limit: float

    def __bool__(self) -> bool:
        return self.statistic <= self.limit

    def __str__(self) -> str:
        verdict = "passed" if self else "FAILED"
        return f"{verdict}: {self.what} is {self.statistic:.3g} (limit {self.limit:.3g})"


@torch.no_grad()
def check_whiteness(steps: Any, paths: Paths) -> Check:
    """Test Lemma 1: each v is independent of its x_next, of all later states and of the other v.

    The vectors are rank-transformed and expanded in cosine features. The statistic is the largest
    correlation between the features of two vectors, in standard errors. For a step that has
    `encode`, z must also be standard normal.
    """
    steps, paths = list(steps) if isinstance(steps, Iterable) else [steps], Paths(*paths)
    if len(steps) != len(paths.u):
        raise RevgenError(f"The paths take {len(paths.u)} reverse steps, not {len(steps)}.")
    if len(paths.x[0]) < 500:
        raise RevgenError(f"The check needs 500 paths or more, and has {len(paths.x[0])}.")
    noise = [_h(step)(x, u) for step, x, u in zip(steps, paths.x[1:], paths.u, strict=True)]
    with seeded(0):
        of_v, of_x = ([_features(_ranks(x)) for x in group] for group in (noise, paths.x[1:]))
    scores: dict[str, Tensor] = {}
    for k, (step, z, features) in enumerate(zip(steps, noise, of_v, strict=True), 1):
        others = {f"x_{j}": w for j, w in enumerate(of_x, 1) if j >= k}
        others |= {f"v_{j}": w for j, w in enumerate(of_v, 1) if j > k}
        scores |= {
            f"the dependence of v_{k} on {name}": features.T @ w for name, w in others.items()
        }
        if hasattr(step, "encode"):
            cosines = _cosines(torch.special.ndtr(z))
            scores[f"the departure of v_{k} from uniform"] = cosines.sum(0)
            for a, b in itertools.combinations(cosines.unbind(1), 2):
                name = f"the dependence within v_{k}"
                scores[name] = torch.cat([scores.get(name, a[:0]), a.T @ b])
    what = max(scores, key=lambda name: float(scores[name].abs().max()))
    tests = sum(score.numel() for score in scores.values())
    limit = -normal.quantile(torch.tensor(FALSE_ALARM / 2 / tests))
    return Check(what, float(scores[what].abs().max()) / len(paths.x[0]) ** 0.5, float(limit))


@torch.no_grad()
def check_characteristic(
    step: Any, truth: ReverseStep[Any], x_next: Tensor, limit: float = 0.02, points: int = 4096
) -> Check:
    """Test Lemma 2: E[exp(j w . h(x_next, U)) | x_next] is the same for every row of x_next."""
    x, _, u = _true_samples(truth, x_next, points)
    return _compare_laws("the characteristic function of v", _on_grid(_h(step), x, u), limit)


@torch.no_grad()
def check_affine(
    truth: ReverseStep[Any], x_next: Tensor, limit: float = 0.02, points: int = 4096
) -> Check:
    """Test Theorems 7 to 9: whether an input-affine reversal can exist. A failure rules it out.

    Such a reversal needs the standardised U given x_next to have the same distribution at every
    x_next, up to a rotation. So this compares the distribution of its norm across the rows of
    x_next. The test is valid for m < n too.
    """
    u = _true_samples(truth, x_next, points)[2]
    u = u - u.mean(1, keepdim=True)
    length = torch.linalg.qr(u).Q.norm(dim=2, keepdim=True)
    return _compare_laws("the shape of the standardised U", length, limit)


@torch.no_grad()
def check_density_ratio(
    step: Any, truth: ReverseStep[Any], x_next: Tensor, limit: float = 1e-4, points: int = 64
) -> Check:
    """Test Theorem 3: the range of h and the ratio (25) are the same for every row of x_next.

    The ratio is xi(v) = p(u | x_next) / |det dh/du|. Each v that h gives at one row is solved for
    at the neighbouring rows by Newton's method, so h must be differentiable by torch.
    """
    h, (x, _, u) = _h(step), _true_samples(truth, x_next, points)
    centre = u.median(1, keepdim=True).values.expand_as(u).flatten(0, 1)
    x, u = x.flatten(0, 1), u.flatten(0, 1)

    def h_of_u(u: Tensor, x: Tensor) -> Tensor:
        with contextlib.suppress(RuntimeError):  # Raised if h passes u to NumPy.
            if (v := _h(step, check=False)(x, u)).requires_grad:
                return v
        raise RevgenError("This check needs an h that torch can differentiate in u.")

    def log_xi(x: Tensor, u: Tensor) -> Tensor:
        return truth.log_prob(x, u) - newton.log_determinant(newton.jacobian(h_of_u, u, x)[1])[1]

    v, expected, gap = h(x, u), log_xi(x, u), 0.0
    signs = newton.log_determinant(newton.jacobian(h_of_u, u, x)[1])[0].view(-1, points)
    if (folded := (signs != signs.median(1, keepdim=True).values) | (signs == 0)).any():
        return Check(
            "the share of u where h folds back or is flat", float(folded.double().mean()), 0
        )
    # The last search starts from the centre, to find any other branch if h is not one-to-one.
    for shift, start, must_solve in (points, u, True), (-points, u, True), (points, centre, False):
        other = x.roll(shift, 0)
        found = newton.solve(h_of_u, v, start.roll(shift, 0), other)
        solved = found.isfinite().all(1)
        if must_solve and not solved.all():
            return Check(
                "the share of v outside the range at another x_next",
                float((~solved).double().mean()),
                0,
            )
        gaps = log_xi(other[solved], found[solved]) - expected[solved]
        gap = max([gap, *gaps.abs().nan_to_num(math.inf).tolist()])
    return Check("the change with x_next in log xi(v)", gap, limit)


@torch.no_grad()
def check_one_curve(
    step: Any, truth: ReverseStep[Any], x_next: Tensor, limit: float = 1e-4, points: int = 256
) -> Check:
    """Test Theorem 6 (m = 1): at all rows, h is the same monotone function of the true cdf."""
    x, z, u = _true_samples(truth, x_next, points)
    if z.shape[1] != 1:
        raise RevgenError("Theorem 6 is for scalar noise. Use check_density_ratio.")
    v = _on_grid(_h(step), x, u)[:, z[:, 0].argsort(), 0]
    if not (v.diff() * v.diff().median().sign() > 0).all():
        return Check("the failure of h to be strictly monotone", math.inf, limit)
    return Check(
        "the change with x_next in h's curve", float((v - v[0]).abs().max() / v.std()), limit
    )


def characteristic(v: Tensor, w: Tensor) -> Tensor:
    """Estimate the characteristic function of samples v (..., N, m) at the frequencies w."""
    return (1j * (v @ w.T)).exp().mean(-2)


def _h(step: Any, check: bool = True) -> Callable[[Tensor, Tensor], Tensor]:
    """Extract the function h(x_next, u) from a step. With `check`, its results are validated."""
    if isinstance(step, Chain):
        raise RevgenError("This check takes one step of a chain, such as chain[0].")
    given = getattr(step, "encode", None) or getattr(step, "h", step)

    def h(x_next: Tensor, u: Tensor) -> Any:  # A user's function may work in place.
        return given(x_next.clone(), u.clone()) if callable(given) else None

    def checked(x_next: Tensor, u: Tensor) -> Tensor:
        v = h(x_next, u)
        if not isinstance(v, Tensor) or v.shape != u.shape or v.isnan().any():
            raise RevgenError(
                f"h(x_next, u) must give numbers in the shape of u, {tuple(u.shape)}."
            )
        if len(u) > 1 and (v == v[0]).all(0).any() and (u != u[0]).any(0).all():
            raise RevgenError("h(x_next, u) has an entry that does not change with u.")
        return v

    return checked if check else h


def _on_grid(h: Callable[[Tensor, Tensor], Tensor], x: Tensor, u: Tensor) -> Tensor:
    return h(x.flatten(0, 1), u.flatten(0, 1)).view_as(u)


def _true_samples(
    truth: ReverseStep[Any], x_next: Tensor, points: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Draw quasi-random samples of the true U given each row of x_next.

    Returns:
        x_next repeated to (rows, points, n), the Sobol z (points, m), and u (rows, points, m).
    """
    check_integer("points", points, 16)
    x = as_floats("x_next", x_next).double()
    if (
        x.ndim != 2
        or len(x.unique(dim=0)) < 2
        or not isinstance(getattr(truth, "conditioner", None), Posterior)
    ):
        raise RevgenError(
            "Give a step of exact_reversal, and two or more different rows x_next (N, n)."
        )
    sobol = torch.quasirandom.SobolEngine(truth.conditioner.m, scramble=True, seed=0)
    z, x = normal.quantile(sobol.draw(points, dtype=x.dtype)), x[:, None].expand(-1, points, -1)
    return x, z, truth.decode(x, z)


def _compare_laws(what: str, v: Tensor, limit: float) -> Check:
    """Compare the characteristic functions of samples (rows, points, m) between the rows."""
    with seeded(0):
        w = 1.5 * torch.randn(64, v.shape[2], dtype=v.dtype) / v.shape[2] ** 0.5
    spread = (v - v.median(1, keepdim=True).values).abs().flatten(0, 1).median(0).values / 0.6745
    spread = spread.clamp(min=1e-30)
    values = torch.stack([characteristic(row, w / spread) for row in v])
    return Check(
        f"the change with x_next in {what}", float((values - values[:, None]).abs().max()), limit
    )


def _ranks(x: Tensor) -> Tensor:
    return (torch.searchsorted(x.T.contiguous().sort().values, x.T.contiguous()).T + 0.5) / len(x)


def _cosines(v: Tensor) -> Tensor:
    """Return cosine features (N, m, FREQUENCIES), which are orthonormal if v is uniform."""
    return 2**0.5 * (math.pi * v.float()[..., None] * torch.arange(1, FREQUENCIES + 1)).cos()


def _features(v: Tensor) -> Tensor:
    """Return standardised cosine features of each entry of v, and of random projections of v."""
    features, across = _cosines(v).flatten(1), 16 * (v.shape[1] > 1)
    directions = 8 * torch.randn(v.shape[1], across) / v.shape[1] ** 0.5
    features = torch.cat(
        [features, (v.float() @ directions + 2 * math.pi * torch.rand(across)).cos()], 1
    )
    return (features - features.mean(0)) / features.std(0).clamp(min=1e-3)
