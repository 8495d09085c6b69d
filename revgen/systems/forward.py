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
from revgen.systems.laws import VectorLaw, bulk


class VectorSystem(ABC):
    """One step x_next = f(x, u), for x (..., n) and u (..., m) with the law `noise`."""

    n: int | None
    noise: VectorLaw

    @abstractmethod
    def f(self, x: Tensor, u: Tensor) -> Tensor:
        """f on rows."""

    @abstractmethod
    def g(self, x_next: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """g on rows, NaN where there is none, and log |det df/dx| there."""

    def around(self, x: Tensor, u: Tensor) -> "VectorSystem":
        """The system whose g keeps to the branch of f on which these rows lie, if f has folds."""
        return self

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        """x_next = f(x, u)."""
        (x, u), batch = as_rows(x=(x, self.n), u=(u, self.noise.size))
        with torch.autocast(x.device.type, enabled=False):
            return self.f(x, u).reshape(*batch, x.shape[1])

    def undo(self, x_next: Tensor, u: Tensor) -> Tensor:
        """x = g(x_next, u), in the type of x_next."""
        like = as_floats("x_next", x_next)
        (x_next, u), batch = as_rows(x_next=(like, self.n), u=(u, self.noise.size))
        with torch.autocast(like.device.type, enabled=False):
            x = self.g(x_next.to(like), u)[0].to(like)
        if (lost := x.isnan().any(1)).any():
            raise RevgenError(
                f"No x solves f(x, u) = x_next at x_next={x_next[lost][0].tolist()}, "
                f"u={u[lost][0].tolist()}. With this u, f reaches this x_next from no state."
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

    def f(self, x: Tensor, u: Tensor) -> Tensor:
        return x @ self.F.T.to(x) + u @ self.G.T.to(x)

    def g(self, x_next: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        x_next, u = x_next.double(), u.double()
        return (x_next - u @ self.G.T.to(u)) @ self.F_inverse.T.to(u), self.log_det.to(u)


class NonlinearSystem(VectorSystem):
    """System (2), x_next = f(x, u). Its inverse in x is found by Newton's method.

    Args:
        f: Takes tensors (..., n) and (..., m) to (..., n), by differentiable torch operations.
            Wherever the states go, it must be invertible in x, and x and x_next must fix u.
        noise: The law of u.
    """

    def __init__(self, f: Callable[[Tensor, Tensor], Tensor], noise: Distribution) -> None:
        if not callable(f):
            raise RevgenError(f"f must be a function f(x, u), not a {type(f).__name__}.")
        self.function, self.n, self.noise = f, None, VectorLaw("noise", noise)
        self.home: Tensor | None = None
        self.orientation = 0.0

    def around(self, x: Tensor, u: Tensor) -> "NonlinearSystem":
        system, slope = copy.copy(self), newton.jacobian(self.f, x, u)[1]
        system.home = bulk(x)[0]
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
        others = (torch.asinh, torch.ones_like) if self.home is None else (self.home.expand_as,)
        for start in others:  # For an f that is steep, undefined or folded at x_next.
            if (lost := x.sum(1).isnan() & x_next.sum(1).isfinite()).any():
                x[lost], slope[lost] = self._solve(x_next[lost], start(x_next[lost]).to(x), u[lost])
        if torch.is_grad_enabled() and (x_next - self.f(x, u)).requires_grad:
            for _ in range(2):  # Each step of length zero carries one order of derivatives.
                gap = x_next - self.f(x, u)
                x = x + newton.divide(gap - gap.detach(), slope)
            slope = newton.jacobian(self.f, x, u, graph=True)[1]
        return x, newton.log_determinant(slope)[1]

    def _solve(self, x_next: Tensor, start: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """x and df/dx. Where det df/dx has another sign than at `home`, x is beyond a fold."""
        x = newton.solve(self.f, x_next, start, u)
        slope = newton.jacobian(self.f, x, u)[1]
        flipped = newton.log_determinant(slope)[0] * self.orientation < 0
        if self.home is not None and flipped.any():
            at_home = newton.jacobian(self.f, self.home.to(x).expand_as(x[flipped]), u[flipped])[1]
            folded = newton.log_determinant(at_home)[0] * self.orientation >= 0
            x[flipped] = x[flipped].masked_fill(folded[:, None], torch.nan)
        return x, slope


def _rank(matrix: Tensor, given: Any) -> int:
    """To the precision that the matrix was given in, whatever the units of x and u."""
    for axis in 1, 0:
        matrix = matrix / matrix.abs().amax(axis, keepdim=True).clamp(min=1e-300)
    return int(torch.linalg.matrix_rank(matrix.to(as_floats("matrix", given).dtype)))
