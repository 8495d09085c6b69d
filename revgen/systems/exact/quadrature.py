"""The distribution of u given x_next by quadrature, for any f and any state and noise densities.

    p(u | x_next) p'(x_next) = p_U(u) p(g(x_next, u)) / |det df/dx|

The conditional of entry i integrates this over the later entries, with the earlier ones fixed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from revgen.core import normal
from revgen.core.walk import Groups, Law, with_gradient
from revgen.errors import RevgenError
from revgen.systems import newton
from revgen.systems.exact.cubature import ROUNDING, Axes, Integral, log_sum_by
from revgen.systems.exact.posterior import Moments, Posterior
from revgen.systems.forward import VectorSystem
from revgen.systems.laws import median_and_spread

MAX_ENTRIES = 3
CHUNK = {1: 4096, 2: 256, 3: 8}
"""The number of rows that are integrated at a time, by the size of the noise."""
MAX_ITERATIONS = 200
MIN_REACH = 32
"""Narrow modes are searched for at least this many spreads from the centre and from a hint."""


class Density(Protocol):
    def log_prob(self, x: Tensor) -> Tensor:
        """Return log p(x) for rows x."""


@dataclass(frozen=True)
class Accuracy:
    """The target accuracy of a step, and the error that it inherits from tabulated earlier states.

    Attributes:
        tolerance: The relative error to aim for in each integral.
        inherited: The relative error of the state's density.
        log_floor: The log density at which the state's table ends.
    """

    tolerance: float
    inherited: float = 0.0
    log_floor: float = -math.inf


def log_joint(system: VectorSystem, state: Density, x_next: Tensor, u: Tensor) -> Tensor:
    """Return log p(x_next, u) for rows. It is NaN where no x solves f(x, u) = x_next."""
    x, log_det = system.g(x_next, u)
    lost = x.sum(1).isnan()
    log_p = system.noise.log_prob(u) + state.log_prob(x.nan_to_num()) - log_det
    return log_p.masked_fill(lost, math.nan)


def noise_hint(system: VectorSystem, x: Tensor, u: Tensor) -> Callable[[Tensor], Tensor]:
    """Make a function that gives, for each x_next, the u that reaches it from the median state.

    With heavy tails, an extreme x_next can be explained by an extreme u as well as by an extreme
    state, so quadrature has to look there too. If no such u is found, the median u is used.
    """
    spread = median_and_spread(system.f(x, u).detach())[1]
    x, u = median_and_spread(x)[0], median_and_spread(u)[0]
    slope = newton.jacobian(lambda u, x: system.f(x, u), u[None], x[None])[1][0].nan_to_num()
    nearest = ((slope / spread[:, None]).nan_to_num().pinverse() / spread).T  # For m < n.

    def hint(x_next: Tensor) -> Tensor:
        start, given = u.expand(len(x_next), -1), x.expand_as(x_next)
        found = newton.solve(lambda u, x: system.f(x, u) @ nearest, x_next @ nearest, start, given)
        return found.where(found.isfinite(), u)

    return hint


class Quadrature(Posterior):
    """The distribution of u given x_next, by integrating their joint density.

    Args:
        log_joint: That log density, as a function of rows x_next and u.
        x_next, u: A sample from it, used to locate its mass and estimate the width of its modes.
        bounds: The lower and upper bound of each entry of u, (2, m).
        accuracy: The target accuracy.
        hint: Given rows x_next, returns a second u near which there may be mass.
    """

    def __init__(
        self,
        log_joint: Callable[[Tensor, Tensor], Tensor],
        x_next: Tensor,
        u: Tensor,
        bounds: Tensor,
        accuracy: Accuracy,
        hint: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.n, self.m, self.chunk = x_next.shape[1], u.shape[1], CHUNK[u.shape[1]]
        centre, spread = median_and_spread(u)
        self.log_joint, self.accuracy = log_joint, accuracy
        self.hint = hint or (lambda x_next: centre.expand(len(x_next), -1))
        curvature = torch.stack([self._curvature(x_next, u, step) for step in spread.diag()], 1)
        distance = (u - centre).abs().minimum((u - self.hint(x_next)).abs())
        narrow = curvature * distance**2 > 100  # Excludes heavy tails, which are far but wide.
        reach = (1.5 * distance * narrow).amax(0).maximum(MIN_REACH * spread)
        self.axes = Axes(bounds[0], bounds[1], centre, spread, reach, curvature.amax(0))

    @classmethod
    def of(cls, law: Density, sample: Tensor, bounds: Tensor, accuracy: Accuracy) -> "Quadrature":
        """Wrap an unconditional density, as a conditioner without x_next."""
        return cls(lambda _, x: law.log_prob(x), sample[:, :0], sample, bounds, accuracy)

    def groups(self, x_next: Tensor) -> Groups[Law, None]:
        known = x_next.new_zeros(len(x_next), 0)
        for i in range(self.m):
            u = yield (..., i), _EntryLaw(self, x_next, known)
            known = torch.cat([known, u[:, None]], 1)

    def log_prob(self, x_next: Tensor | None, u: Tensor) -> Tensor:
        def on_rows(x_next: Tensor, u: Tensor) -> Tensor:
            joint = self.log_joint(x_next, u)
            self.check_floor(joint.where(joint > -math.inf, 0))
            return joint.where(~joint.isnan(), -math.inf) - self._log_marginal(x_next)

        return self.by_rows(on_rows, x_next, u=u)

    @torch.no_grad()
    def estimate_marginal(self, x_next: Tensor) -> Tensor:
        """Return log p' and its error, (2, N), for rows x_next. A poor estimate is not an error."""
        entries = (_EntryLaw(self, x, x[:, :0]) for x in x_next.split(self.chunk))
        return torch.cat([torch.stack(e.integral.sides(strict=False))[:, 0] for e in entries], 1)

    def error(self, x_next: Tensor | None, u: Tensor) -> Tensor:
        """Return a conservative estimate of the error in each entry of `encode(x_next, u)`."""
        return self.by_rows(
            lambda *rows: self.teacher_force(*rows, _EntryLaw.error)[0], x_next, u=u
        )

    def check_floor(self, log_density: Tensor) -> Tensor:
        """Return the relative error due to the state's table, or raise if it ends too soon."""
        beyond = (self.accuracy.log_floor - log_density.detach()).exp().nan_to_num()
        if (beyond > self.accuracy.tolerance).any():
            raise RevgenError(
                f"This x_next or u is too far out: its density, exp({log_density.min():.0f}), "
                f"depends on states beyond the table of the step before, which ends at "
                f"exp({self.accuracy.log_floor:.0f})."
            )
        return self.accuracy.inherited + beyond

    @torch.no_grad()
    def _curvature(self, x_next: Tensor, u: Tensor, spread: Tensor) -> Tensor:
        """Estimate the second derivative of -log p along one axis, or 0 away from a mode."""
        step = 1e-4 * spread
        values = torch.stack([self.log_joint(x_next, u + j * step) for j in range(-2, 3)])
        # Take the smaller of the two one-sided estimates, since a kink can inflate only one.
        bend = (-values.diff(n=2, dim=0)[::2].amax(0)).nan_to_num(0, 0, 0).clamp(min=1e-12)
        # log p also curves sharply near an edge of its support, which is not a mode.
        widths = 3 * step * bend.rsqrt()[:, None]
        beside = torch.stack([self.log_joint(x_next, u + j * widths) for j in (-1, 1)])
        return bend * ((beside < values[2]) & beside.isfinite()).all(0) / step.sum() ** 2

    def _log_marginal(self, x_next: Tensor) -> Tensor:
        return _EntryLaw(self, x_next, x_next[:, :0]).log_total()

    def _cumulant(self, x_next: Tensor, t: Tensor) -> Tensor:
        tilted = _EntryLaw(self, x_next, x_next[:, :0], lambda row, u: (t[row] * u).sum(1))
        return tilted.log_total() - self._log_marginal(x_next)

    def _moments(self, x_next: Tensor) -> Moments:
        def tilt(_: Tensor, u: Tensor) -> Tensor:  # Second moments must converge, not just mass.
            return ((u - self.axes.centre) / self.axes.spread).square().sum(1).log1p()

        entry, rows = _EntryLaw(self, x_next, x_next[:, :0], tilt), len(x_next)
        self.check_floor(entry.integral.sides()[0][0])
        row, u, log_weight = entry.rule()
        log_mass = log_weight + self.log_joint(x_next[row], u)
        weight = (log_mass - log_sum_by(row, log_mass, rows)[row]).exp()[:, None]
        mean = u.new_zeros(rows, self.m).index_add(0, row, weight * u)
        gap = u - mean[row]
        squares = (weight * gap)[:, :, None] * gap[:, None]
        return Moments(mean, u.new_zeros(rows, self.m, self.m).index_add(0, row, squares))


def _refuse_second_derivatives(_: Tensor) -> None:
    if torch.is_grad_enabled():
        raise RevgenError(
            "Quadrature's h and psi have first derivatives only. Leave out create_graph."
        )


class _EntryLaw:
    """The `Law` of the next entry of u, given x_next and the `known` earlier entries.

    `tilt(row, u)`, if given, is added to the log density. It serves to compute expectations.
    """

    def __init__(
        self,
        of: Quadrature,
        x_next: Tensor,
        known: Tensor,
        tilt: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        def log_f(row: Tensor, rest: Tensor) -> Tensor:
            u = torch.cat([known.index_select(0, row), rest], 1)
            log_p = of.log_joint(x_next.index_select(0, row), u)
            return log_p + tilt(row, u) if tilt else log_p

        self.of, self.log_f = of, log_f
        self.axes = Axes(*(values[known.shape[1] :] for values in of.axes))
        keys = torch.arange(len(x_next))[:, None] if tilt else torch.cat([x_next, known], 1)
        hints = of.hint(x_next.detach())[:, known.shape[1] :]
        self.integral = Integral(log_f, keys, hints, self.axes, of.accuracy.tolerance)
        first = torch.zeros(min(1, len(x_next)), dtype=torch.long)
        tried = log_f(first, self.axes.centre.expand(len(first), -1))
        self.tracked = torch.is_grad_enabled() and (tried.requires_grad or x_next.requires_grad)

    def rule(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return fixed nodes to differentiate on. That is valid only if the density has no jump."""
        if self.tracked and self.integral.has_jump():
            raise RevgenError(
                "The density jumps, as it does at a bounded state or a kink in f, and quadrature "
                "cannot differentiate across a jump. Use torch.no_grad() and finite differences."
            )
        return self.integral.rule()

    def log_total(self) -> Tensor:
        return self._log_masses(None)[0]

    def log_prob(self, u: Tensor) -> Tensor:
        log_mass = self.integral.sides(u.detach())[0]
        return self.integral.log_density() - log_mass.logsumexp(0)

    def encode(self, u: Tensor) -> Tensor:
        log_mass = self._log_masses(u.detach())
        if log_mass.isinf().any():
            raise RevgenError("This u is outside the support of p(u | x_next).")
        moved = (u - u.detach()) * (self.integral.log_density() - log_mass.detach()).exp()
        if moved.requires_grad:
            moved.register_hook(_refuse_second_derivatives)
        return normal.quantile_of_sides(
            *(log_mass + moved * u.new_tensor([[1], [-1]])).log_softmax(0)
        )

    def error(self, u: Tensor) -> Tensor:
        log_mass, error = self.integral.sides(u)
        log_sides = log_mass.log_softmax(0)
        dz = (log_sides.sum(0) - normal.log_pdf(normal.quantile_of_sides(*log_sides))).exp()
        return dz * (error + self.of.check_floor(log_mass) + ROUNDING * (1 + log_mass.abs())).sum(0)

    def decode(self, z: Tensor) -> Tensor:
        u = self._solve(z.detach())
        tracked = self.tracked or (torch.is_grad_enabled() and z.requires_grad)
        return with_gradient(self, u, z, orders=1) if tracked else u

    def _log_masses(self, cut: Tensor | None) -> Tensor:
        log_mass = self.integral.sides(cut)[0]
        self.of.check_floor(log_mass if cut is not None else log_mass[0])
        if not self.tracked:
            return log_mass
        side, u, log_weight = self.rule()
        terms = log_weight + self.log_f(side % self.integral.rows, u)
        return log_sum_by(side, terms, 2 * self.integral.rows).view_as(log_mass)

    def _solve(self, z: Tensor) -> Tensor:
        """Solve encode(u) = z by Newton's method, bisecting if a step would leave the bracket."""
        low, high, centre, spread = (values[0] for values in self.axes[:4])
        u, answer = self._initial_guess(), torch.empty_like(z)  # Solved rows get u = NaN.
        tolerance = self.of.accuracy.tolerance * z.abs().clamp(min=1)
        for iteration in range(MAX_ITERATIONS):
            log_mass, error = self.integral.sides(u)
            now = normal.quantile_of_sides(*log_mass.log_softmax(0))
            log_slope = self.integral.log_density() - log_mass.logsumexp(0) - normal.log_pdf(now)
            reach = 2 * ((u - centre).abs() + spread)
            step = ((z - now) / log_slope.exp()).clamp(-reach, reach)
            step = step.where(log_mass.isfinite().all(0), reach.copysign(log_mass[1] - log_mass[0]))
            low, high = u.where(step > 0, low), u.where(step < 0, high)
            close = (z - now).abs() <= error.amax(0).maximum(tolerance)
            done = close | (high - low <= 1e-15 * reach) | (step == 0)
            self.of.check_floor(log_mass[:, done & ~u.isnan()])
            last = step.where(close & (step.abs() < 1e-6 * spread), 0)
            answer, u = (
                (u + last).where(done & ~u.isnan(), answer),
                (u + step).where(~done, math.nan),
            )
            if u.isnan().all():
                return answer
            slow = (high - low).isfinite() & (iteration > 8 and iteration % 3 == 0)
            u = ((low + high) / 2).where(((u <= low) | (u >= high) | slow) & ~u.isnan(), u)
        raise RevgenError(f"The inverse cdf was not found for z as large as {z.abs().max():g}.")

    def _initial_guess(self) -> Tensor:
        """Return the middle of each row's box with the most mass, or its finite end."""
        self.integral.sides()
        boxes = self.integral.boxes
        order = boxes.log_mass.argsort()
        last = torch.zeros(self.integral.rows, dtype=torch.long)
        chosen = order[last.scatter_reduce(0, boxes.row[order], torch.arange(len(order)), "amax")]
        ends = torch.stack([boxes.low[chosen, 0], boxes.high[chosen, 0]])
        return ends.where(ends.isfinite(), math.nan).nanmean(0)
