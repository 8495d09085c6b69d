"""The exact reversal of a sequence of systems, and its best Gaussian approximation."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from revgen.core.chain import Chain, ReverseStep
from revgen.core.walk import Groups, Law
from revgen.errors import RevgenError, check_number
from revgen.systems.batching import VectorConditioner
from revgen.systems.exact import closed, table
from revgen.systems.exact.marginals import as_conditioner
from revgen.systems.exact.posterior import Posterior
from revgen.systems.exact.quadrature import (
    MAX_ENTRIES,
    Accuracy,
    Density,
    Quadrature,
    log_joint,
    noise_hint,
)
from revgen.systems.forward import LinearSystem, VectorSystem
from revgen.systems.laws import Gaussians, VectorLaw
from revgen.systems.simulation import as_systems, probe
from revgen.systems.support import state_bounds

MAX_COMPONENTS = 2**16
KNOWN_MODES = 512


def exact_reversal(
    systems: Sequence[VectorSystem],
    initial: Distribution,
    *,
    quadrature: bool = False,
    tolerance: float = 1e-9,
) -> Chain[Posterior]:
    """Build the reverse steps of Theorem 4. `chain[k](x_next, v)` gives x_k, for uniform v.

    Linear steps have a closed form as long as the state and the noise are Gaussian mixtures. Other
    steps use quadrature, for noise of up to 3 entries. After such a step the state's density has to
    be tabulated for the next one, which limits the state and the noise to 2 entries each.

    Args:
        systems: The forward steps, first to last.
        initial: The distribution of x_0.
        quadrature: Use quadrature even where there is a closed form.
        tolerance: The relative error that quadrature allows in each probability.
    """
    systems, law = as_systems(systems), VectorLaw("initial", initial)
    check_number("tolerance", tolerance, 1e-12, 1e-2)
    closed_steps = 0 if quadrature else _closed_steps(systems, law)
    for k in range(closed_steps, len(systems)):
        if systems[k].noise.size > MAX_ENTRIES:
            raise RevgenError(
                f"Step {k} needs quadrature, which takes noise of up to {MAX_ENTRIES} entries, "
                f"not {systems[k].noise.size}. Use learn_reversal."
            )
        if k + 1 < len(systems):
            _check_tabulable(k, law.size, systems[k].noise.size)
    systems, paths = probe(systems, initial)

    steps: list[ReverseStep[Posterior]] = []
    mixture: Any = law.gaussians
    for system in systems[:closed_steps]:
        pair = closed.joint(system, mixture, system.noise.gaussians)  # type: ignore[arg-type]
        steps.append(ReverseStep(system, conditioner := closed.ClosedForm(pair, law.size)))
        mixture = conditioner.next_state
    if closed_steps == len(systems):
        return Chain(tuple(steps), closed.ClosedForm(mixture, 0))

    for given in {law, *(system.noise for system in systems)}:
        if given.size <= 2:
            as_conditioner(given)  # Raises an error unless the density integrates to 1.
    state: Density = mixture or law
    accuracy, x = Accuracy(tolerance), paths.x[closed_steps]
    bounds = state_bounds(systems, initial, paths)
    for k, system in enumerate(systems[closed_steps:], closed_steps):
        x, u = _with_modes(x, state, paths.u[k])
        u, x = _with_modes(u, system.noise.gaussians, x)
        hint, x = noise_hint(system, x, u), system.f(x, u).detach()
        joint = functools.partial(log_joint, system, state)
        step = Quadrature(joint, x, u, system.noise.bounds, accuracy, hint)
        steps.append(ReverseStep(system, step))
        if k + 1 < len(systems):
            state = tabulated = table.Table(step, x, bounds[k + 1])
            accuracy = tabulated.accuracy
    return Chain(tuple(steps), _Start(len(systems) - 1, step, x, bounds[-1]))


def moment_matched(exact: Any) -> Any:
    """Replace each exact step by the Gaussian with the true mean and covariance of u given x_next.

    These are the best Gaussian reverse kernels. A chain from `exact_reversal` gives a chain, which
    still starts from the true distribution of the last state. A single step gives a step, and a
    slice of steps gives a tuple.
    """
    if isinstance(exact, Chain):
        return Chain(moment_matched(exact.steps), exact.start)
    if isinstance(exact, list | tuple):
        return tuple(map(moment_matched, exact))
    if not (isinstance(exact, ReverseStep) and isinstance(exact.conditioner, Posterior)):
        raise RevgenError("Only a chain from exact_reversal, or its steps, knows its true moments.")
    return ReverseStep(exact.system, closed.MomentMatched(exact.conditioner))


class _Start(VectorConditioner):
    """The distribution of the last state after a step by quadrature, tabulated on first use."""

    def __init__(self, k: int, step: Quadrature, sample: Tensor, bounds: Tensor) -> None:
        self.k, self.step, self.sample, self.bounds = k, step, sample, bounds
        self.n, self.m, self.chunk = 0, step.n, step.chunk

    @functools.cached_property
    def law(self) -> Quadrature:
        _check_tabulable(self.k, self.step.n, self.step.m)
        state = table.Table(self.step, self.sample, self.bounds)
        return Quadrature.of(state, self.sample, self.bounds, state.accuracy)

    def groups(self, x_next: Tensor) -> Groups[Law, None]:
        return self.law.groups(x_next)

    def log_prob(self, x_next: Tensor | None, u: Tensor) -> Tensor:
        return self.step.log_marginal(u)


def _with_modes(sample: Tensor, law: object, other: Tensor) -> tuple[Tensor, Tensor]:
    """Append a mixture's means to a sample, so rare modes are seen, and extend `other` to match."""
    if isinstance(law, Gaussians):
        sample = torch.cat([sample, law.mean[:KNOWN_MODES].detach()])
    return sample, other[torch.arange(len(sample)) % len(other)]


def _closed_steps(systems: Sequence[VectorSystem], initial: VectorLaw) -> int:
    """Count the leading steps after which the state is still a Gaussian mixture."""
    if not initial.gaussians:
        return 0
    components = len(initial.gaussians.mean)
    for k, system in enumerate(systems):
        if not isinstance(system, LinearSystem) or not system.noise.gaussians:
            return k
        components *= len(system.noise.gaussians.mean)
        if components > MAX_COMPONENTS:
            raise RevgenError(
                f"Mixture noise multiplies the state's components: step {k} would have "
                f"{components:,}, and the limit is {MAX_COMPONENTS:,}. Take fewer steps, set "
                "quadrature=True, or use learn_reversal."
            )
    return len(systems)


def _check_tabulable(k: int, n: int, m: int) -> None:
    if n not in table.DEPTH or m not in table.MAX_NODES:
        raise RevgenError(
            f"The density of the state after step {k} has no closed form, and a table of it takes "
            f"n and m of up to 2, not {n} and {m}. Reverse that step last and draw its x_next with "
            "revgen.simulate, or use learn_reversal."
        )
