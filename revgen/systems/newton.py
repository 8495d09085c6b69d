"""Jacobians and roots of a function y = f(x, given) that treats each row by itself."""

import math
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

Function: TypeAlias = Callable[[Tensor, Tensor], Tensor]
MAX_ITERATIONS = 100


def jacobian(f: Function, x: Tensor, given: Tensor, graph: bool = False) -> tuple[Tensor, Tensor]:
    """y and dy/dx, one matrix for each row. With `graph`, they are differentiable in turn."""
    with torch.inference_mode(False), torch.enable_grad():
        if not graph:
            x, given = x.detach().clone().requires_grad_(), given.detach().clone()
        y = f(x, given)
        rows = [
            torch.autograd.grad(entry.sum(), x, None, True, graph, materialize_grads=True)[0]
            for entry in (y if y.requires_grad else y + 0 * x[:, :1]).unbind(1)
        ]
    return y if graph else y.detach(), torch.stack(rows, 1)


def log_determinant(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The sign and log |det| of each matrix (N, n, n). LAPACK is slow on very small ones."""
    if matrices.shape[1] > 2:
        return torch.linalg.slogdet(matrices)
    a, *rest = matrices.flatten(1).unbind(1)
    determinant = a * rest[2] - rest[0] * rest[1] if rest else a
    return determinant.sign(), determinant.abs().log()


def divide(y: Tensor, matrices: Tensor) -> Tensor:
    """matrices^-1 y for each row, and not finite where a matrix is singular."""
    if y.shape[1] == 1:
        return y / matrices[:, 0]
    if y.shape[1] > 2:
        return torch.linalg.solve_ex(matrices, y[..., None]).result[..., 0]
    (a, b, c, d), (p, q) = matrices.flatten(1).unbind(1), y.unbind(1)
    return torch.stack([d * p - b * q, a * q - c * p], 1) / (a * d - b * c)[:, None]


@torch.no_grad()
def solve(f: Function, target: Tensor, start: Tensor, given: Tensor) -> Tensor:
    """The x with f(x, given) = target, or NaN where none is found.

    A Newton step is cut to a quarter until it shortens the residual.
    """
    eps, answer = torch.finfo(target.dtype).eps, torch.full_like(start, torch.nan)
    rows, x, step = torch.arange(len(start), device=start.device), start, torch.zeros_like(start)
    distance, share = torch.full_like(x[:, :1], torch.inf), torch.ones_like(x[:, :1])
    for _ in range(MAX_ITERATIONS):
        trial = torch.addcmul(x, share, step)
        y, slope = jacobian(f, trial, given)
        residual = target - y
        better = _length(residual) <= distance * (1 - share / 4)
        x, step = trial.where(better, x), divide(residual, slope).where(better, step)
        distance = _length(residual).where(better, distance)
        share = (2 * share).clamp(max=1).where(better, share / 4)
        # A short step leaves about its square. One that no longer helps is rounding error.
        short = torch.where(better, 0.03 * eps**0.5 * _length(x), eps**0.5 * (1 + _length(x)))
        started = distance.isfinite()
        done = (_length(step) <= short) & started
        # From a point without a slope, move aside, to a number that is unlikely to be special.
        flat = ~_length(step).isfinite()
        step = step.where(~flat, (1 + x.abs()) / math.e)
        distance = distance.where(~flat, 1 / eps**2)
        keep = (~done & started & (share > eps)).squeeze(1).nonzero().squeeze(1)
        if len(keep) < len(rows):
            answer[rows] = (x + step).where(done, torch.nan)
            rows, x, step, distance, share, target, given = (
                part.index_select(0, keep)
                for part in (rows, x, step, distance, share, target, given)
            )
        if len(rows) == 0:
            break
    return answer


def _length(x: Tensor) -> Tensor:
    return x.abs() @ x.new_ones(x.shape[1], 1)  # Summing a short last axis is slower.
