"""The paper's forward systems on vectors, (2) and (3), and their simulation."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from revgen.core import newton
from revgen.core.laws import VectorLaw, bulk
from revgen.core.vectors import as_floats, as_rows
from revgen.errors import RevgenError, check_integer

PROBE_PATHS = 4096
PROBE_STRETCH = 1.6
"""f is probed this much further out than the paths go: to six deviations of a Gaussian."""


class VectorSystem(ABC):
    """One step x_next = f(x, u), for x (..., n) and u (..., m) with the law `noise`."""

    n: int | None
    noise: VectorLaw

    @abstractmethod
    def forward(self, x: Tensor, u: Tensor) -> Tensor:
        """f on rows."""

    @abstractmethod
    def backward(self, x_next: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """g on rows, NaN where there is none, and log |det df/dx| there."""

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        """x_next = f(x, u)."""
        (x, u), batch = as_rows(x=(x, self.n), u=(u, self.noise.size))
        with torch.autocast(x.device.type, enabled=False):
            return self.forward(x, u).reshape(*batch, x.shape[1])

    def undo(self, x_next: Tensor, u: Tensor) -> Tensor:
        """x = g(x_next, u), in the type of x_next."""
        like = as_floats("x_next", x_next)
        (x_next, u), batch = as_rows(x_next=(like, self.n), u=(u, self.noise.size))
        with torch.autocast(like.device.type, enabled=False):
            x = self.backward(x_next.to(like), u)[0].to(like)
        if (lost := x.isnan().any(1)).any():
            raise RevgenError(
                f"No x solves f(x, u) = x_next at x_next={x_next[lost][0].tolist()}, "
                f"u={u[lost][0].tolist()}. f must be invertible in x, onto the whole space."
            )
        return x.reshape(*batch, x.shape[1])


class LinearSystem(VectorSystem):
    """System (3), x_next = F x + G u.

    Args:
        F: (n, n) and nonsingular, or a number.
        G: (n, m) of rank m, or a number.
        noise: The law of u. By default it is standard normal.
    """

    n: int

    def __init__(self, F: Any, G: Any, noise: Distribution | None = None) -> None:
        self.F, self.G = (
            torch.atleast_2d(as_floats(*x)).double().cpu() for x in (("F", F), ("G", G))
        )
        self.n, m = len(self.F), self.G.shape[-1]
        if self.F.shape != (self.n, self.n) or self.G.shape != (self.n, m):
            raise RevgenError(
                f"F and G must have the shapes (n, n) and (n, m), not {tuple(self.F.shape)} and "
                f"{tuple(self.G.shape)}."
            )
        if _rank(self.F, F) < self.n:
            raise RevgenError("F is singular, so x_next and u do not fix x. Give an invertible F.")
        if (rank := _rank(self.G, G)) < m:
            raise RevgenError(
                f"G has {m} columns but rank {rank}, so x and x_next do not fix u. Drop the "
                "columns that depend on others."
            )
        standard = Normal(torch.zeros(m, dtype=torch.float64), 1)
        self.noise = VectorLaw("noise", standard if noise is None else noise)
        if self.noise.size != m:
            raise RevgenError(f"G has {m} columns, but noise has {self.noise.size} entries.")
        self.F_inverse, self.log_det = self.F.inverse(), self.F.slogdet().logabsdet

    @classmethod
    def diffusion(cls, eps: float, n: int = 1) -> "LinearSystem":
        """Process (1) on R^n: x_next = sqrt(1 - eps) x + sqrt(eps) u."""
        check_integer("n", n, 1)
        share = as_floats("eps", eps).double()
        if share.ndim or not 0 < share < 1:
            raise RevgenError(
                f"eps={eps} is not possible. Give one number strictly between 0, where a step has "
                "no noise, and 1, where it keeps nothing of x."
            )
        return cls((1 - share).sqrt() * torch.eye(n).double(), share.sqrt() * torch.eye(n).double())

    def forward(self, x: Tensor, u: Tensor) -> Tensor:
        return x @ self.F.T.to(x) + u @ self.G.T.to(x)

    def backward(self, x_next: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        x_next, u = x_next.double(), u.double()
        return (x_next - u @ self.G.T.to(u)) @ self.F_inverse.T.to(u), self.log_det.to(u)


class NonlinearSystem(VectorSystem):
    """System (2), x_next = f(x, u). Its inverse in x is found by Newton's method.

    Args:
        f: Takes tensors (..., n) and (..., m) to (..., n), by differentiable torch operations.
            It must be invertible in x, and x and x_next must fix u.
        noise: The law of u.
    """

    def __init__(self, f: Callable[[Tensor, Tensor], Tensor], noise: Distribution) -> None:
        if not callable(f):
            raise RevgenError(f"f must be a function f(x, u), not a {type(f).__name__}.")
        self.f, self.n, self.noise = f, None, VectorLaw("noise", noise)

    def forward(self, x: Tensor, u: Tensor) -> Tensor:
        try:
            x_next = self.f(x, u)
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            raise RevgenError(
                f"f failed on x {tuple(x.shape)} and u {tuple(u.shape)} in {x.dtype}. It must "
                f"use torch on batches, and cast its own tensors, as in A.to(x). It said: {error}"
            ) from error
        if not isinstance(x_next, Tensor) or x_next.shape != x.shape:
            raise RevgenError(
                f"f must return a tensor of the shape of x, {tuple(x.shape)}, but returned "
                f"{tuple(x_next.shape) if isinstance(x_next, Tensor) else type(x_next).__name__}."
            )
        return x_next.to(x)

    def backward(self, x_next: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        u = u.to(x_next)
        x = newton.solve(self.forward, x_next, x_next, u)
        for start in (
            torch.asinh,
            torch.ones_like,
        ):  # for an f that is steep, or undefined, at x_next
            if (lost := x.sum(1).isnan() & x_next.sum(1).isfinite()).any():
                x[lost] = newton.solve(self.forward, x_next[lost], start(x_next[lost]), u[lost])
        slope = newton.jacobian(self.forward, x, u)[1]
        if torch.is_grad_enabled() and (x_next - self.forward(x, u)).requires_grad:
            for _ in range(2):  # Each step of length zero carries one order of derivatives.
                gap = x_next - self.forward(x, u)
                x = x + newton.divide(gap - gap.detach(), slope)
            slope = newton.jacobian(self.forward, x, u, graph=True)[1]
        return x, newton.log_determinant(slope)[1]


class Paths(NamedTuple):
    """Forward paths: the states x_0 to x_K, each (N, n), and the noise u_0 to u_{K-1}."""

    x: list[Tensor]
    u: list[Tensor]


def simulate(
    systems: Sequence[VectorSystem], initial: Any, n: int | None = None, seed: int = 0
) -> Paths:
    """Run the systems forward.

    Args:
        systems: One for each step.
        initial: The law of x_0, or samples of it as rows.
        n: How many paths. By default one from each sample, or 10,000 from a law.
        seed: For all that is drawn.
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
    """`simulate` from the rows x, with torch's global generator."""
    paths = Paths([x], [])
    for k, system in enumerate(systems):
        if system.n not in (None, x.shape[1]):
            raise RevgenError(
                f"System {k} has n={system.n}, but the state has {x.shape[1]} entries."
            )
        paths.u.append(system.noise.sample(len(x)).to(x))
        paths.x.append(x := system.forward(x, paths.u[-1]).detach())
        if not x.isfinite().all():
            raise RevgenError(f"System {k} gives states that are not finite.")
    return paths


def probe(systems: Sequence[VectorSystem], initial: Any) -> Paths:
    """Simulated paths, along which each f has been found to meet the paper's assumptions."""
    paths = simulate(systems, initial, PROBE_PATHS)
    for k, (system, x, u) in enumerate(zip(systems, paths.x, paths.u, strict=False)):
        if isinstance(system, NonlinearSystem):
            _check_assumptions(f"f of step {k}", system, x, u)
        elif _misses(system, x.double(), u.double(), 1e-5).any():
            raise RevgenError(
                f"F of step {k} is nearly singular: so little of x is left in x_next that rounding "
                "wipes it out. Take a shorter step."
            )
    return paths


def as_systems(systems: Any) -> tuple[VectorSystem, ...]:
    """One system or a sequence of them, as a tuple."""
    found = tuple(systems) if isinstance(systems, Sequence) else (systems,)
    if not found or not all(isinstance(system, VectorSystem) for system in found):
        raise RevgenError("systems must be a list of LinearSystem or NonlinearSystem, one a step.")
    return found


def as_samples(initial: Any) -> Tensor:
    """Samples of x_0 as rows."""
    x = as_floats("initial", initial).detach().cpu()
    if x.ndim not in (1, 2) or x.numel() == 0:
        raise RevgenError(f"initial must be a law or samples (N, n), not {tuple(x.shape)}.")
    return x.reshape(len(x), -1)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the CPU's global generator, which torch.distributions use, and then restore it.

    The seed is hashed, or a user's own draws after `torch.manual_seed(seed)` would repeat ours.
    """
    check_integer("seed", seed, 0, 2**64 - 1)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        yield


def _rank(matrix: Tensor, given: Any) -> int:
    """To the precision that the matrix was given in, whatever the units of x and u."""
    for axis in 1, 0:
        matrix = matrix / matrix.abs().amax(axis, keepdim=True).clamp(min=1e-300)
    return int(torch.linalg.matrix_rank(matrix.to(as_floats("matrix", given).dtype)))


def _misses(system: VectorSystem, x: Tensor, u: Tensor, share: float) -> Tensor:
    """The rows where g(f(x, u), u) is further from x than this share of its size."""
    found, spread = system.backward(system.forward(x, u).detach(), u)[0], bulk(x)[1]
    return ~((found - x).abs() <= share * (spread.where(spread > 0, 1) + x.abs() / 10)).all(1)


def _check_assumptions(name: str, system: NonlinearSystem, x: Tensor, u: Tensor) -> None:
    wider = x.lerp(bulk(x)[0], 1 - PROBE_STRETCH)
    wider = wider.where(system.forward(wider, u).isfinite().all(1, keepdim=True), x)
    signs = newton.log_determinant(newton.jacobian(system.forward, wider, u)[1])[0]
    wrong = _misses(system, x, u, 1e-2) | (signs * signs.median() < 0)
    if wrong.any() or not signs.any():
        raise RevgenError(
            f"{name} is not invertible in x, or not differentiable by torch: df/dx vanishes or "
            f"changes sign, or several x give one x_next, near "
            f"x={wider[wrong.int().argmax()].tolist()}."
        )
    by_noise = newton.jacobian(lambda u, x: system.forward(x, u), u, x)[1]
    if (rank := int(torch.linalg.matrix_rank(by_noise).max())) < u.shape[1]:
        raise RevgenError(
            f"{name} has {u.shape[1]} entries of noise, but df/du has rank {rank}, so x and "
            "x_next do not fix u. Drop the entries that add nothing."
        )
