"""The inverse of the mixture cdf in plain torch. It is also the reference for the Triton kernel.

Each entry is mirrored into the lower tail, where F keeps its relative precision, and the equation
log F(u) = log Phi(z) is solved by Halley's method (Newton's, corrected for curvature).

The root lies between the smallest and the largest of the components' own quantiles m_j + s_j z.
This bracket shrinks as the iteration proceeds, and a step that would leave it is replaced by
bisection. The result for one entry does not depend on the other entries.
"""

import math

import torch
from torch import Tensor

from revgen.core import normal

SQRT_HALF = math.sqrt(0.5)
MAX_ITERATIONS = 200
FREE_ITERATIONS = 8
"""After this many iterations, every fourth one bisects, which breaks cycles."""
LAST_STEP = 4.0
"""Stop after a step below LAST_STEP * eps^(1/3) times the smallest scale.

Halley's method converges cubically, so the remaining error is then of the order of eps.
"""
RESIDUAL = 8.0
"""A residual below RESIDUAL * eps * (1 - log Phi(z)) is only rounding error."""
CHUNK = 2**16
"""The number of entries solved at a time on a CPU, so that the temporaries fit in its cache."""


def solve(z: Tensor, log_weight: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    """Solve Phi^-1(F(u)) = z for u, given z of shape (n,) and mixture parameters (K, n)."""
    if len(z) == 0:
        return z.clone()
    size = CHUNK if z.is_cpu else len(z)
    chunks = zip(*(part.split(size, -1) for part in (z, log_weight, mean, scale)), strict=True)
    return torch.cat([_solve_chunk(*chunk) for chunk in chunks])


def _solve_chunk(z: Tensor, log_weight: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    eps, largest = torch.finfo(z.dtype).eps, torch.finfo(z.dtype).max
    mirror = torch.ones_like(z).copysign_(-z)
    z, mean, weight = z * mirror, mean * mirror, log_weight.exp()
    in_bulk = z.amin() > -11
    target = torch.erfc(z * -SQRT_HALF).mul_(0.5).log_() if in_bulk else torch.special.log_ndtr(z)

    quantiles = torch.addcmul(mean, scale, z).clamp_(-largest, largest)
    low, high = quantiles.amin(0), quantiles.amax(0)
    u = quantiles.mul_(weight).sum(0).clamp_(low, high)
    last_step = scale.amin(0).mul_(LAST_STEP * eps ** (1 / 3))
    parameters = [log_weight, weight, mean, scale]

    answer, unsolved = torch.empty_like(u), torch.arange(len(u), device=u.device)
    for iteration in range(MAX_ITERATIONS):
        log_cdf, slope, curvature = _log_cdf(u, *parameters)
        residual = target - log_cdf
        newton = residual / slope
        step = newton / curvature.mul_(newton).mul_(0.5).add_(1).nan_to_num_(1).clamp_(0.5, 2)
        last = newton.abs_() <= last_step
        answer.scatter_(0, unsolved, torch.where(last, u + step, u))

        # Positive while neither the residual nor the bracket is down to rounding error.
        ulp = u.abs().mul_(eps)
        margin = residual.abs().add_(target - 1, alpha=RESIDUAL * eps).minimum(high - low - 2 * ulp)
        keep = ((margin > 0) & ~last).nonzero().squeeze(1)
        if len(keep) == 0:
            break
        if len(keep) < len(u):
            rows = unsolved, u, low, high, target, last_step, residual, step, ulp
            unsolved, u, low, high, target, last_step, residual, step, ulp = (
                row.index_select(0, keep) for row in rows
            )
            parameters = [p.gather(1, keep.expand(len(p), -1)) for p in parameters]

        below = residual > 0
        low, high = torch.where(below, u, low), torch.where(below, high, u)
        u = u + step.abs_().maximum(ulp).copysign_(residual)
        middle = torch.add(low / 2, high, alpha=0.5)
        bisect = iteration >= FREE_ITERATIONS and iteration % 4 == 0
        u = middle if bisect else torch.where((low < u) & (u < high), u, middle)
    return answer.mul_(mirror)


def _log_cdf(
    u: Tensor, log_weight: Tensor, weight: Tensor, mean: Tensor, scale: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return L = log F(u), L' and L''/L'. The slow `log_ndtr` is used only near underflow."""
    x = (mean - u).div_(scale).mul_(SQRT_HALF)
    log_cdf = torch.erfc(x).mul_(weight).sum(0).mul_(0.5).log_()
    if not log_cdf.amin() >= normal.LOG_SMALL:
        tail = (log_cdf < normal.LOG_SMALL).nonzero().squeeze(1)
        terms = log_weight[:, tail] + torch.special.log_ndtr(x[:, tail] / -SQRT_HALF)
        log_cdf[tail] = terms.logsumexp(0)
    # Clamp the terms of distant components, because exp is many times slower when it underflows.
    shares = (log_weight - (log_cdf + normal.LOG_SQRT_2PI)).addcmul_(x, x, value=-1)
    slopes = shares.clamp_(min=normal.LOG_SMALL).exp_().div_(scale)
    slope = slopes.sum(0)
    return log_cdf, slope, slopes.mul_(x).div_(scale).sum(0).div_(slope * SQRT_HALF).sub_(slope)
