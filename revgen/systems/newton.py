"""Batched Jacobians and Newton's method, for a function y = f(x, given) of independent rows."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

type Function = Callable[[Tensor, Tensor], Tensor]
MAX_ITERATIONS = 100
MAX_FLAT = 3
"""A row is abandoned after this many points with a singular Jacobian, as where f saturates."""


def jacobian(f: Function, x: Tensor, given: Tensor, graph: bool = False) -> tuple[Tensor, Tensor]:
    """Return y and dy/dx, with one matrix per row. With `graph`, both stay differentiable."""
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
    """Return the sign and log |det| of matrices (N, n, n). LAPACK is too slow for n <= 2."""
    if matrices.shape[1] > 2:
        return torch.linalg.slogdet(matrices)
    a, *rest = matrices.flatten(1).unbind(1)
    determinant = a * rest[2] - rest[0] * rest[1] if rest else a
    return determinant.sign(), determinant.abs().log()


def divide(y: Tensor, matrices: Tensor) -> Tensor:
    """Solve matrices @ x = y for each row. The result is not finite for a singular matrix."""
    if y.shape[1] == 1:
        return y / matrices[:, 0]
    if y.shape[1] > 2:
        return torch.linalg.solve_ex(matrices, y[..., None]).result[..., 0]
    (a, b, c, d), (p, q) = matrices.flatten(1).unbind(1), y.unbind(1)
    return torch.stack([d * p - b * q, a * q - c * p], 1) / (a * d - b * c)[:, None]


@torch.no_grad()
def solve(f: Function, target: Tensor, start: Tensor, given: Tensor) -> Tensor:
    """Solve f(x, given) = target for each row, from `start`. A row with no solution gets NaN.

    This is Newton's method with backtracking. The step is quartered until it reduces the residual:
    by any amount if it stops short of the root, and by a sufficient fraction if it overshoots.
    """
    eps, answer = torch.finfo(target.dtype).eps, torch.full_like(start, torch.nan)
    rows, x, step = torch.arange(len(start), device=start.device), start, torch.zeros_like(start)
    distance, step_size = torch.full_like(x[:, :1], torch.inf), torch.ones_like(x[:, :1])
    flats, before = torch.zeros_like(step_size), torch.zeros_like(x)
    floor = 4 * eps * (_l1_norm(target) + _l1_norm(given))  # The residual's rounding error.
    for _ in range(MAX_ITERATIONS):
        trial = torch.addcmul(x, step_size, step)
        y, slope = jacobian(f, trial, given)
        trial_distance = _l1_norm(residual := target - y)
        stalled = (trial_distance >= distance) & (distance <= floor)
        overshot = _row_sum(residual * before) < 0
        better = trial_distance <= distance * (1 - overshot * step_size / 4)
        x, step = trial.where(better, x), divide(residual, slope).where(better, step)
        distance, before = trial_distance.where(better, distance), residual.where(better, before)
        step_size = (2 * step_size).clamp(max=1).where(better, step_size / 4)
        # Convergence is quadratic, so stop after a step of about sqrt(eps), or a stalled one.
        size, length = _l1_norm(x), _l1_norm(step)
        short = eps**0.5 * torch.where(better, 0.03 * size, size + trial_distance.isfinite())
        started = (distance + size).isfinite()
        done = ((length <= short) | stalled) & started
        # At a singular point, jump by an irrational amount, which is unlikely to hit another.
        flat = ~length.isfinite()
        step = step.where(~flat, (1 + x.abs()) / math.e)
        distance = distance.where(~flat, 1 / eps**2)
        flats = flats + flat
        at_fold = (step_size < 1e-4) & (step_size * length < 1e-3 * size)
        active = ~done & started & (step_size > eps) & ~at_fold & (flats < MAX_FLAT)
        keep = active.squeeze(1).nonzero().squeeze(1)
        if len(keep) < len(rows):
            answer[rows] = (x + step).where(length <= short, x).where(done, torch.nan)
            state = rows, x, step, distance, before, step_size, flats, floor, target, given
            rows, x, step, distance, before, step_size, flats, floor, target, given = (
                part.index_select(0, keep) for part in state
            )
        if len(rows) == 0:
            break
    return answer


def _l1_norm(x: Tensor) -> Tensor:
    return _row_sum(x.abs())


def _row_sum(x: Tensor) -> Tensor:
    """Sum each row, to (N, 1). A matrix product is faster than `sum` over a short last axis."""
    return x if x.shape[1] == 1 else x @ x.new_ones(x.shape[1], 1)
