"""The paper's conditions as tests of any reverse step. Each can refute, and none can prove.

A `step` is a reverse step of revgen's, an object with a method h(x_next, u), or such a function
itself, on rows. `truth` is the step that `exact_reversal` gives for the same system and state.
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
"""The chance that a right reversal fails `check_whiteness`."""
WAVES = 4


@dataclass(frozen=True)
class Check:
    """A verdict, which is true if the statistic is within the limit."""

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
    """Lemma 1: each v is independent of its x_next, of all later states and of the other v.

    The statistic is the largest correlation, in standard errors, between waves of the ranks of
    two such vectors. A step with `encode` also promises that its z is standard normal.
    """
    steps, paths = list(steps) if isinstance(steps, Iterable) else [steps], Paths(*paths)
    if len(steps) != len(paths.u):
        raise RevgenError(f"The paths take {len(paths.u)} reverse steps, not {len(steps)}.")
    if len(paths.x[0]) < 500:
        raise RevgenError(f"The check needs 500 paths or more, and has {len(paths.x[0])}.")
    noise = [_h(step)(x, u) for step, x, u in zip(steps, paths.x[1:], paths.u, strict=True)]
    with seeded(0):
        of_v, of_x = ([_waves(_ranks(x)) for x in group] for group in (noise, paths.x[1:]))
    scores: dict[str, Tensor] = {}
    for k, (step, z, waves) in enumerate(zip(steps, noise, of_v, strict=True), 1):
        others = {f"x_{j}": w for j, w in enumerate(of_x, 1) if j >= k}
        others |= {f"v_{j}": w for j, w in enumerate(of_v, 1) if j > k}
        scores |= {f"the dependence of v_{k} on {name}": waves.T @ w for name, w in others.items()}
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
    """Lemma 2: E[exp(j w . h(x_next, U)) | x_next] is the same for all the rows x_next."""
    x, _, u = _quantiles(truth, x_next, points)
    return _one_law("the characteristic function of v", _on_grid(_h(step), x, u), limit)


@torch.no_grad()
def check_affine(
    truth: ReverseStep[Any], x_next: Tensor, limit: float = 0.02, points: int = 4096
) -> Check:
    """Theorems 7 to 9: whether an input-affine reversal can exist. A failure rules it out.

    One needs the standardised U given x_next to keep its shape, up to a rotation, so the law of
    its length must be the same for all the rows x_next. This holds for m < n too.
    """
    u = _quantiles(truth, x_next, points)[2]
    u = u - u.mean(1, keepdim=True)
    length = torch.linalg.qr(u).Q.norm(dim=2, keepdim=True)
    return _one_law("the shape of the standardised U", length, limit)


@torch.no_grad()
def check_density_ratio(
    step: Any, truth: ReverseStep[Any], x_next: Tensor, limit: float = 1e-4, points: int = 64
) -> Check:
    """Theorem 3: at all rows x_next, h has one range and (25), p(u | x_next) / |det dh/du| = xi(v).

    Each v that h reaches at one row is solved for at the next, so h must be differentiable.
    """
    h, (x, _, u) = _h(step), _quantiles(truth, x_next, points)
    centre = u.median(1, keepdim=True).values.expand_as(u).flatten(0, 1)
    x, u = x.flatten(0, 1), u.flatten(0, 1)

    def by_u(u: Tensor, x: Tensor) -> Tensor:
        with contextlib.suppress(RuntimeError):  # as from NumPy, on a tensor with a gradient
            if (v := _h(step, check=False)(x, u)).requires_grad:
                return v
        raise RevgenError("This check needs an h that torch can differentiate in u.")

    def log_xi(x: Tensor, u: Tensor) -> Tensor:
        return truth.log_prob(x, u) - newton.log_determinant(newton.jacobian(by_u, u, x)[1])[1]

    v, expected, gap = h(x, u), log_xi(x, u), 0.0
    signs = newton.log_determinant(newton.jacobian(by_u, u, x)[1])[0].view(-1, points)
    if (folded := (signs != signs.median(1, keepdim=True).values) | (signs == 0)).any():
        return Check(
            "the share of u where h folds back or is flat", float(folded.double().mean()), 0
        )
    # From the centre, the search may find another branch of an h that is not one-to-one.
    for shift, start, must_solve in (points, u, True), (-points, u, True), (points, centre, False):
        other = x.roll(shift, 0)
        found = newton.solve(by_u, v, start.roll(shift, 0), other)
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
    """Theorem 6, for m = 1: h against the true cdf is one strictly monotone curve for all rows."""
    x, z, u = _quantiles(truth, x_next, points)
    if z.shape[1] != 1:
        raise RevgenError("Theorem 6 is for scalar noise. Use check_density_ratio.")
    v = _on_grid(_h(step), x, u)[:, z[:, 0].argsort(), 0]
    if not (v.diff() * v.diff().median().sign() > 0).all():
        return Check("the failure of h to be strictly monotone", math.inf, limit)
    return Check(
        "the change with x_next in h's curve", float((v - v[0]).abs().max() / v.std()), limit
    )


def characteristic(v: Tensor, w: Tensor) -> Tensor:
    """The mean of exp(j w . v) over samples v (..., N, m), for each of the rows w."""
    return (1j * (v @ w.T)).exp().mean(-2)


def _h(step: Any, check: bool = True) -> Callable[[Tensor, Tensor], Tensor]:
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


def _quantiles(
    truth: ReverseStep[Any], x_next: Tensor, points: int
) -> tuple[Tensor, Tensor, Tensor]:
    """x_next (rows, points, n), z (points, m) at Sobol points, and the true u (rows, points, m)."""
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


def _one_law(what: str, v: Tensor, limit: float) -> Check:
    """Compare samples (rows, points, m) at frequencies that suit their spread."""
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
    """(N, m, WAVES) functions of each entry, which are orthonormal if it is uniform."""
    return 2**0.5 * (math.pi * v.float()[..., None] * torch.arange(1, WAVES + 1)).cos()


def _waves(v: Tensor) -> Tensor:
    """Standardised waves along each entry of v, and in random directions across them."""
    waves, across = _cosines(v).flatten(1), 16 * (v.shape[1] > 1)
    directions = 8 * torch.randn(v.shape[1], across) / v.shape[1] ** 0.5
    waves = torch.cat([waves, (v.float() @ directions + 2 * math.pi * torch.rand(across)).cos()], 1)
    return (waves - waves.mean(0)) / waves.std(0).clamp(min=1e-3)
