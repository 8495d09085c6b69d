"""Simulating forward paths, and checking along them that a system meets the paper's assumptions."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from revgen.core.tensors import as_floats
from revgen.errors import RevgenError, check_integer
from revgen.systems import newton
from revgen.systems.forward import NonlinearSystem, VectorSystem
from revgen.systems.laws import VectorLaw, median_and_spread

PROBE_PATHS = 4096
MAX_UNRECOVERABLE = 0.005
"""The fraction of states that may be unrecoverable because of rounding, as where f saturates."""


class Paths(NamedTuple):
    """Forward paths: the states x_0 to x_K, each (N, n), and the noise u_0 to u_{K-1}."""

    x: list[Tensor]
    u: list[Tensor]


def simulate(
    systems: Sequence[VectorSystem], initial: Any, n: int | None = None, seed: int = 0
) -> Paths:
    """Run the systems forward, and return the states and the noise of every step.

    Args:
        systems: One system for each step.
        initial: The distribution of x_0, or samples of it as rows.
        n: The number of paths. The default is one per sample, or 10,000 for a distribution.
        seed: The seed of all random draws.
    """
    with seeded(seed):
        if n is not None:
            check_integer("n", n, 1)
        if isinstance(initial, Distribution):
            x = VectorLaw("initial", initial).sample(n or 10_000).double()
        else:
            x = as_samples(initial)
            x = x if n is None else x[torch.randint(len(x), (n,))]
        return run_forward(as_systems(systems), x)


def run_forward(systems: Sequence[VectorSystem], x: Tensor) -> Paths:
    """Like `simulate`, but start from the rows x and use torch's global generator."""
    paths = Paths([x], [])
    for k, system in enumerate(systems):
        if system.n not in (None, x.shape[1]):
            raise RevgenError(
                f"System {k} has n={system.n}, but the state has {x.shape[1]} entries."
            )
        paths.u.append(system.noise.sample(len(x)).to(x))
        paths.x.append(x := system.f(x, paths.u[-1]).detach())
        if not x.isfinite().all():
            raise RevgenError(f"System {k} gives states that are not finite.")
    return paths


def probe(systems: Sequence[VectorSystem], initial: Any) -> tuple[list[VectorSystem], Paths]:
    """Simulate paths, and raise an error if a system breaks the paper's assumptions on them.

    Returns:
        The systems, each restricted by `around` to the branch that the paths use, and the paths.
    """
    paths, found = simulate(systems, initial, PROBE_PATHS), []
    for k, given in enumerate(systems):
        x, u = paths.x[k].double(), paths.u[k].double()
        found.append(system := given.around(x, u))
        if isinstance(system, NonlinearSystem):
            _check_assumptions(f"f of step {k}", system, x, u)
        elif _not_recovered(system, x, u, 1e-5).double().mean() > MAX_UNRECOVERABLE:
            raise RevgenError(
                f"F of step {k} is nearly singular: so little of x is left in x_next that rounding "
                "wipes it out. Take a shorter step."
            )
    return found, paths


def as_systems(systems: Any) -> tuple[VectorSystem, ...]:
    """Validate one system or a sequence of them, and return a tuple."""
    found = tuple(systems) if isinstance(systems, Sequence) else (systems,)
    if not found or not all(isinstance(system, VectorSystem) for system in found):
        raise RevgenError(
            "systems must be a list of LinearSystem or NonlinearSystem, one per step."
        )
    return found


def as_samples(initial: Any) -> Tensor:
    """Validate samples of x_0, and return them as rows (N, n)."""
    x = as_floats("initial", initial).detach().cpu()
    if x.ndim not in (1, 2) or x.numel() == 0:
        raise RevgenError(
            f"initial must be a distribution or samples (N, n), not {tuple(x.shape)}."
        )
    return x.reshape(len(x), -1)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global CPU generator, which torch.distributions use, and restore it on exit.

    The seed is hashed first. Otherwise a user's own draws after `torch.manual_seed(seed)` would be
    identical to these.
    """
    check_integer("seed", seed, 0, 2**64 - 1)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        yield


def _not_recovered(system: VectorSystem, x: Tensor, u: Tensor, tolerance: float) -> Tensor:
    """Mark the rows where g(f(x, u), u) differs from x by more than this relative tolerance."""
    found, spread = system.g(system.f(x, u).detach(), u)[0], median_and_spread(x)[1]
    return ~((found - x).abs() <= tolerance * (spread.where(spread > 0, 1) + x.abs() / 10)).all(1)


def _check_assumptions(name: str, system: NonlinearSystem, x: Tensor, u: Tensor) -> None:
    x_next, slope = newton.jacobian(system.f, x, u)
    rounding = newton.divide(1e-15 * x_next.abs().clamp(min=1e-300), slope).abs()
    flat = ~(rounding <= 1e-3 * median_and_spread(x)[1]).all(1)
    excused = flat & (flat.double().mean() <= MAX_UNRECOVERABLE)
    flipped = newton.log_determinant(slope)[0] * system.orientation < 0
    if (wrong := (_not_recovered(system, x, u, 1e-2) & ~excused) | flipped).any():
        raise RevgenError(
            f"{name} is not invertible in x, or not differentiable by torch: df/dx vanishes or "
            f"changes sign, or several x give one x_next, near x={x[wrong][0].tolist()}, which "
            "the paths reach. Take a shorter step, or start from narrower states."
        )
    by_noise = newton.jacobian(lambda u, x: system.f(x, u), u, x)[1]
    if (rank := int(torch.linalg.matrix_rank(by_noise).max())) < u.shape[1]:
        raise RevgenError(
            f"{name} has {u.shape[1]} entries of noise, but df/du has rank {rank}, so x and "
            "x_next do not determine u. Drop the entries that add nothing."
        )
