"""The paper's forward systems on vectors, (2) and (3)."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from revgen.core.tensors import as_floats
from revgen.errors import RevgenError, check_integer
from revgen.systems import newton
from revgen.systems.batching import as_rows
from revgen.systems.laws import VectorLaw, median_and_spread


class VectorSystem(ABC):
    """A forward step x_next = f(x, u), for states x (..., n) and noise u (..., m) from `noise`."""

    n: int | None
    noise: VectorLaw

    @abstractmethod
    def f(self, x: Tensor, u: Tensor) -> Tensor:
        """Apply the step to rows x and u."""

    @abstractmethod
    def g(self, x_next: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """Solve f(x, u) = x_next for rows x, with log |det df/dx|. x is NaN if there is none."""

    def around(self, x: Tensor, u: Tensor) -> "VectorSystem":
        """If f is not one-to-one, return a copy whose g picks the branch that these rows lie on."""
        return self

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        """Return x_next = f(x, u), for any batch shape."""
        (x, u), batch = as_rows(x=(x, self.n), u=(u, self.noise.size))
        with torch.autocast(x.device.type, enabled=False):
            return self.f(x, u).reshape(*batch, x.shape[1])

    def undo(self, x_next: Tensor, u: Tensor) -> Tensor:
        """Return x = g(x_next, u) in the dtype of x_next, or raise an error if there is none."""
        like = as_floats("x_next", x_next)
        (x_next, u), batch = as_rows(x_next=(like, self.n), u=(u, self.noise.size))
        with torch.autocast(like.device.type, enabled=False):
            x = self.g(x_next.to(like), u)[0].to(like)
        if (lost := x.isnan().any(1)).any():
            raise RevgenError(
                f"No x solves f(x, u) = x_next at x_next={x_next[lost][0].tolist()}, "
                f"u={u[lost][0].tolist()}. With this u, no state leads to this x_next."
            )
        return x.reshape(*batch, x.shape[1])


class LinearSystem(VectorSystem):
    """The linear system (3), x_next = F x + G u.

    Args:
        F: A nonsingular matrix (n, n), or a number.
        G: A matrix (n, m) of rank m, or a number.
        noise: The distribution of u. The default is standard normal.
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
            raise RevgenError(
                "F is singular, so x_next and u do not determine x. Give an invertible F."
            )
        if (rank := _rank(self.G, G)) < m:
            raise RevgenError(
                f"G has {m} columns but rank {rank}, so x and x_next do not determine u. Drop the "
                "columns that depend on others."
            )
        standard = Normal(torch.zeros(m, dtype=torch.float64), 1)
        self.noise = VectorLaw("noise", standard if noise is None else noise)
        if self.noise.size != m:
            raise RevgenError(f"G has {m} columns, but noise has {self.noise.size} entries.")
        self.F_inverse, self.log_det = self.F.inverse(), self.F.slogdet().logabsdet

    @classmethod
    def diffusion(cls, eps: float, n: int = 1) -> "LinearSystem":
        """Make one step of the diffusion (1) on R^n: x_next = sqrt(1 - eps) x + sqrt(eps) u."""
        check_integer("n", n, 1)
        share = as_floats("eps", eps).double()
        if share.ndim or not 0 < share < 1:
            raise RevgenError(
                f"eps={eps} is not possible. Give one number strictly between 0, where a step has "
                "no noise, and 1, where it keeps nothing of x."
            )
        return cls((1 - share).sqrt() * torch.eye(n).double(), share.sqrt() * torch.eye(n).double())

    def f(self, x: Tensor, u: Tensor) -> Tensor:
        return x @ self.F.T.to(x) + u @ self.G.T.to(x)

    def g(self, x_next: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        x_next, u = x_next.double(), u.double()
        return (x_next - u @ self.G.T.to(u)) @ self.F_inverse.T.to(u), self.log_det.to(u)


class NonlinearSystem(VectorSystem):
    """The nonlinear system (2), x_next = f(x, u). It is inverted in x by Newton's method.

    Args:
        f: Maps tensors (..., n) and (..., m) to (..., n), with differentiable torch operations. On
            the states that occur, it must be invertible in x, and x and x_next must determine u.
        noise: The distribution of u.
    """

    def __init__(self, f: Callable[[Tensor, Tensor], Tensor], noise: Distribution) -> None:
        if not callable(f):
            raise RevgenError(f"f must be a function f(x, u), not a {type(f).__name__}.")
        self.function, self.n, self.noise = f, None, VectorLaw("noise", noise)
        # `around` sets these to a typical state, and to the usual sign of det df/dx.
        self.reference: Tensor | None = None
        self.orientation = 0.0

    def around(self, x: Tensor, u: Tensor) -> "NonlinearSystem":
        system, slope = copy.copy(self), newton.jacobian(self.f, x, u)[1]
        system.reference = median_and_spread(x)[0]
        system.orientation = float(newton.log_determinant(slope)[0].median())
        return system

    def f(self, x: Tensor, u: Tensor) -> Tensor:
        try:
            x_next = self.function(x.clone(), u.clone())  # It may work in place.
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
        return x_next.to(x, copy=True)

    def g(self, x_next: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        u = u.to(x_next)
        x, slope = self._solve(x_next, x_next, u)
        reference = self.reference
        others = (torch.asinh, torch.ones_like) if reference is None else (reference.expand_as,)
        for start in others:  # Retry from other starting points, in case x_next was a bad one.
            if (lost := x.sum(1).isnan() & x_next.sum(1).isfinite()).any():
                x[lost], slope[lost] = self._solve(x_next[lost], start(x_next[lost]).to(x), u[lost])
        if torch.is_grad_enabled() and (x_next - self.f(x, u)).requires_grad:
            for _ in range(2):  # Implicit differentiation, as in `core.walk.with_gradient`.
                gap = x_next - self.f(x, u)
                x = x + newton.divide(gap - gap.detach(), slope)
            slope = newton.jacobian(self.f, x, u, graph=True)[1]
        return x, newton.log_determinant(slope)[1]

    def _solve(self, x_next: Tensor, start: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """Return x and df/dx. A solution on another branch than `reference` becomes NaN.

        Such a solution is recognised by the opposite sign of det df/dx.
        """
        x = newton.solve(self.f, x_next, start, u)
        slope = newton.jacobian(self.f, x, u)[1]
        flipped = newton.log_determinant(slope)[0] * self.orientation < 0
        if self.reference is not None and flipped.any():
            at_home = newton.jacobian(
                self.f, self.reference.to(x).expand_as(x[flipped]), u[flipped]
            )[1]
            folded = newton.log_determinant(at_home)[0] * self.orientation >= 0
            x[flipped] = x[flipped].masked_fill(folded[:, None], torch.nan)
        return x, slope


def _rank(matrix: Tensor, given: Any) -> int:
    """Compute the rank at the precision that the matrix was given in, after equilibrating it."""
    for axis in 1, 0:
        matrix = matrix / matrix.abs().amax(axis, keepdim=True).clamp(min=1e-300)
    return int(torch.linalg.matrix_rank(matrix.to(as_floats("matrix", given).dtype)))
