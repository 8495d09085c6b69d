"""Jacobians and roots of a function y = f(x, given) that treats each row by itself."""

import math
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

Function: TypeAlias = Callable[[Tensor, Tensor], Tensor]
MAX_ITERATIONS = 100
MAX_FLAT = 3
"""A row is given up after this many points without a slope, as where f levels off."""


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

    A Newton step is cut to a quarter until it shortens the residual: by any amount if it falls
    short of the root, and by a fair share if it overshoots.
    """
    eps, answer = torch.finfo(target.dtype).eps, torch.full_like(start, torch.nan)
    rows, x, step = torch.arange(len(start), device=start.device), start, torch.zeros_like(start)
    distance, share = torch.full_like(x[:, :1], torch.inf), torch.ones_like(x[:, :1])
    flats, before = torch.zeros_like(share), torch.zeros_like(x)
    floor = 4 * eps * (_length(target) + _length(given))  # What rounding leaves of a residual.
    for _ in range(MAX_ITERATIONS):
        trial = torch.addcmul(x, share, step)
        y, slope = jacobian(f, trial, given)
        left = _length(residual := target - y)
        stalled = (left >= distance) & (distance <= floor)
        overshot = _total(residual * before) < 0
        better = left <= distance * (1 - overshot * share / 4)
        x, step = trial.where(better, x), divide(residual, slope).where(better, step)
        distance, before = left.where(better, distance), residual.where(better, before)
        share = (2 * share).clamp(max=1).where(better, share / 4)
        # A short step leaves about its square. One that no longer helps is rounding error.
        size, length = _length(x), _length(step)
        short = eps**0.5 * torch.where(better, 0.03 * size, size + left.isfinite())
        started = (distance + size).isfinite()
        done = ((length <= short) | stalled) & started
        # From a point without a slope, move aside, to a number that is unlikely to be special.
        flat = ~length.isfinite()
        step = step.where(~flat, (1 + x.abs()) / math.e)
        distance = distance.where(~flat, 1 / eps**2)
        flats = flats + flat
        at_fold = (share < 1e-4) & (share * length < 1e-3 * size)
        keep = (
            (~done & started & (share > eps) & ~at_fold & (flats < MAX_FLAT))
            .squeeze(1)
            .nonzero()
            .squeeze(1)
        )
        if len(keep) < len(rows):
            answer[rows] = (x + step).where(length <= short, x).where(done, torch.nan)
            rows, x, step, distance, before, share, flats, floor, target, given = (
                part.index_select(0, keep)
                for part in (rows, x, step, distance, before, share, flats, floor, target, given)
            )
        if len(rows) == 0:
            break
    return answer


def _length(x: Tensor) -> Tensor:
    return _total(x.abs())


def _total(x: Tensor) -> Tensor:
    """The sum of each row, (N, 1). `sum` is slow over a short last axis."""
    return x if x.shape[1] == 1 else x @ x.new_ones(x.shape[1], 1)
