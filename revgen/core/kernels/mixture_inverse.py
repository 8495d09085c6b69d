"""The inverse of the mixture cdf as one Triton kernel.

It runs the iteration of `revgen.core.inverse` in registers, and entirely in log space.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from revgen.core import inverse, normal

ENTRIES_PER_PROGRAM = 128
_FLOAT32 = torch.finfo(torch.float32)

EPS = tl.constexpr(_FLOAT32.eps)
LARGEST = tl.constexpr(_FLOAT32.max)
LOG_SQRT_2PI = tl.constexpr(normal.LOG_SQRT_2PI)
LAST_STEP = tl.constexpr(inverse.LAST_STEP * _FLOAT32.eps ** (1 / 3))
RESIDUAL = tl.constexpr(inverse.RESIDUAL * _FLOAT32.eps)
MAX_ITERATIONS = tl.constexpr(inverse.MAX_ITERATIONS)
FREE_ITERATIONS = tl.constexpr(inverse.FREE_ITERATIONS)


@triton.jit
def log_ndtr(e: tl.tensor) -> tl.tensor:
    """log Phi(e), from Phi(-x) = t exp(P(2t - 1) - x^2/2) with t = 3/(3 + x), for x >= 0.

    P is a least-squares fit at Chebyshev nodes, within 8e-8 for every x.
    """
    t = 3.0 / (3.0 + tl.abs(e))
    w = 2.0 * t - 1.0
    p = 9.33554693e-05 * w + 0.000249345394
    p = (((p * w - 0.000696502346) * w - 0.00152114576) * w + 0.00333298665) * w + 0.00679306905
    p = (((p * w - 0.0149726947) * w - 0.0419104717) * w + 0.0714728945) * w + 0.698591089
    tail = tl.log(t) + (p * w - 1.41457903) - 0.5 * e * e
    return tl.where(e < 0, tail, tl.log(1.0 - tl.exp(tail)))


@triton.jit(do_not_specialize=["n"])
def solve_kernel(
    z_at: tl.tensor,
    log_weight_at: tl.tensor,
    mean_at: tl.tensor,
    scale_at: tl.tensor,
    u_at: tl.tensor,
    n: tl.tensor,
    COMPONENTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Solve BLOCK entries. ROWS is COMPONENTS rounded up to a power of two."""
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = tl.arange(0, ROWS).to(tl.int64)[:, None]
    # Padding repeats the last entry and the last component. Padded components get zero weight.
    source = tl.minimum(entry, n - 1)
    cell = tl.minimum(row, COMPONENTS - 1) * n + source[None, :]
    z = tl.load(z_at + source)
    mirror = tl.where(z > 0, -1.0, 1.0)
    z = z * mirror
    log_weight = tl.where(row < COMPONENTS, tl.load(log_weight_at + cell), -LARGEST)
    mean = tl.load(mean_at + cell) * mirror[None, :]
    scale = tl.load(scale_at + cell)
    target = log_ndtr(z)

    quantiles = mean + scale * z[None, :]
    quantiles = tl.where(quantiles < -LARGEST, -LARGEST, quantiles)
    low, high = tl.min(quantiles, 0), tl.max(quantiles, 0)
    u = tl.sum(tl.exp(log_weight) * quantiles, 0)
    u = tl.where(u < low, low, tl.where(u > high, high, u))
    last_step = tl.min(scale, 0) * LAST_STEP

    active = entry < n
    iteration = 0
    while (tl.max(active.to(tl.int32), 0) > 0) & (iteration < MAX_ITERATIONS):
        e = (u[None, :] - mean) / scale
        terms = tl.maximum(log_weight + log_ndtr(e), -LARGEST)
        peak = tl.max(terms, 0)
        log_cdf = peak + tl.log(tl.sum(tl.exp(terms - peak[None, :]), 0))
        slopes = tl.exp(log_weight - 0.5 * e * e - LOG_SQRT_2PI - log_cdf[None, :]) / scale
        slope = tl.sum(slopes, 0)
        curvature = -tl.sum(slopes * e / scale, 0) / slope - slope
        residual = target - log_cdf
        newton = residual / slope
        damping = 1.0 + 0.5 * curvature * newton
        step = newton / tl.where(damping > 2.0, 2.0, tl.where(damping > 0.5, damping, 0.5))
        last = tl.abs(newton) <= last_step
        u = tl.where(active & last, u + step, u)

        ulp = tl.abs(u) * EPS
        active = (
            active & ~last & (tl.abs(residual) > (1.0 - target) * RESIDUAL) & (high - low > 2 * ulp)
        )
        low, high = tl.where(residual > 0, u, low), tl.where(residual > 0, high, u)
        moved = u + tl.where(residual > 0, 1.0, -1.0) * tl.maximum(tl.abs(step), ulp)
        trusted = (iteration < FREE_ITERATIONS) | (iteration % 4 != 0)
        inside = (low < moved) & (moved < high) & trusted
        u = tl.where(active, tl.where(inside, moved, low * 0.5 + high * 0.5), u)
        iteration += 1
    tl.store(u_at + entry, u * mirror, mask=entry < n)


def solve(z: Tensor, log_weight: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    """Solve Phi^-1(F(u)) = z for u, given z of shape (n,) and mixture parameters (K, n)."""
    components, n = mean.shape
    u = z.new_empty(n)
    with torch.cuda.device_of(z):
        solve_kernel[(triton.cdiv(n, ENTRIES_PER_PROGRAM),)](
            *(part.contiguous() for part in (z, log_weight, mean, scale)),
            u,
            n,
            COMPONENTS=components,
            ROWS=triton.next_power_of_2(components),
            BLOCK=ENTRIES_PER_PROGRAM,
        )
    return u
