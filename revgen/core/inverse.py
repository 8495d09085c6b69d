"""The inverse of the mixture cdf in plain torch, and the reference for the Triton kernel.

Each entry is mirrored into the lower tail, where F keeps its relative precision, and
log F(u) = log Phi(z) is solved by Newton steps. The root lies between the least and the
greatest of the components' own quantiles m_j + s_j z, and a step that leaves this shrinking
bracket gives way to bisection. An entry's answer does not depend on the other entries.
"""

import math

import torch
from torch import Tensor

from revgen.core import normal

MAX_ITERATIONS = 200
NEWTON_ONLY = 8
"""After this many iterations every fourth one bisects, which breaks Newton's cycles."""
LAST_STEP = 16.0
"""A step under LAST_STEP * sqrt(eps) narrowest scales is the last: the error left is its square."""
RESIDUAL = 8.0
"""A residual under RESIDUAL * eps * (1 - log Phi(z)) is rounding error."""
CHUNK = 2**16
"""Entries solved together, so that their temporaries stay in a CPU's cache."""


def solve(z: Tensor, log_weight: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    """The u with Phi^-1(F(u)) = z, for z of shape (n,) and parameters of shape (K, n)."""
    if len(z) == 0:
        return z.clone()
    size = CHUNK if z.is_cpu else len(z)
    chunks = zip(*(part.split(size, -1) for part in (z, log_weight, mean, scale)), strict=True)
    return torch.cat([_solve_chunk(*chunk) for chunk in chunks])


def _solve_chunk(z: Tensor, log_weight: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    eps, largest = torch.finfo(z.dtype).eps, torch.finfo(z.dtype).max
    mirror = torch.ones_like(z).copysign_(-z)
    z, mean, weight = z * mirror, mean * mirror, log_weight.exp()
    one = torch.ones_like(z[None])
    target, _ = _log_cdf_and_slope(z, one - 1, one, one - 1, one)

    quantiles = torch.addcmul(mean, scale, z).clamp_(-largest, largest)
    low, high = quantiles.amin(0), quantiles.amax(0)
    u = (weight * quantiles).sum(0).clamp_(low, high)
    last_step = LAST_STEP * math.sqrt(eps) * scale.amin(0)

    answer, unsolved = torch.empty_like(u), torch.arange(len(u), device=u.device)
    for iteration in range(MAX_ITERATIONS):
        log_cdf, slope = _log_cdf_and_slope(u, log_weight, weight, mean, scale)
        residual = target - log_cdf
        step = residual / slope
        last = step.abs() <= last_step
        answer[unsolved] = torch.where(last, u + step, u)

        ulp = eps * u.abs()
        going = ~last & (residual.abs() > RESIDUAL * eps * (1 - target)) & (high - low > 2 * ulp)
        keep = going.nonzero().squeeze(1)
        if len(keep) == 0:
            break
        if len(keep) < len(u):
            unsolved, u, low, high, target, last_step, residual, step, ulp = (
                row[keep]
                for row in (unsolved, u, low, high, target, last_step, residual, step, ulp)
            )
            log_weight, weight, mean, scale = (
                p[:, keep] for p in (log_weight, weight, mean, scale)
            )

        low, high = torch.where(residual > 0, u, low), torch.where(residual > 0, high, u)
        u = u + step.abs().maximum(ulp).copysign(residual)
        bisect = iteration >= NEWTON_ONLY and iteration % 4 == 0
        u = torch.where((low < u) & (u < high) & (not bisect), u, low / 2 + high / 2)
    return answer * mirror


def _log_cdf_and_slope(
    u: Tensor, log_weight: Tensor, weight: Tensor, mean: Tensor, scale: Tensor
) -> tuple[Tensor, Tensor]:
    """log F(u) and its derivative. Only entries near underflow pay for the slow `log_ndtr`."""
    x = (mean - u).div_(scale).mul_(math.sqrt(0.5))
    cdf = torch.erfc(x).mul_(weight).sum(0).mul_(0.5)
    pdf = torch.addcmul(log_weight, x, x, value=-1).exp_().div_(scale).sum(0)
    log_cdf, slope = cdf.log(), pdf.div_(cdf).mul_(1 / math.sqrt(2 * math.pi))
    if not cdf.amin() >= normal.SMALL:
        tail = (cdf < normal.SMALL).nonzero().squeeze(1)
        e, log_weight = x[:, tail] * -math.sqrt(2), log_weight[:, tail]
        log_cdf[tail] = (log_weight + torch.special.log_ndtr(e)).logsumexp(0)
        slope[tail] = ((log_weight + normal.log_pdf(e) - log_cdf[tail]).exp() / scale[:, tail]).sum(
            0
        )
    return log_cdf, slope
