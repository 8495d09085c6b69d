"""Fused Triton versions of the formulas in `heads`, for sampling on a GPU.

Each replaces ten or more torch kernels. They work in float32 on contiguous coefficients of the
shape (N, C, rows, columns), with one noise level for the whole batch, and have no gradient.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from revgen.networks import heads
from revgen.networks.basis import BAND_FLOOR

ENTRIES_PER_PROGRAM = 256
FEATURE_LIMIT = tl.constexpr(heads.FEATURE_LIMIT)
FLOOR = tl.constexpr(BAND_FLOOR)
LEAST_VARIANCE = tl.constexpr(heads.LEAST_VARIANCE)


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Clamp x, and propagate NaN as torch does."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit(do_not_specialize=["n", "area", "channels"])
def head_kernel(
    outputs_at: tl.tensor,
    noisy_at: tl.tensor,
    smooth_at: tl.tensor,
    log_snr_at: tl.tensor,
    t_at: tl.tensor,
    result_at: tl.tensor,
    n: tl.tensor,
    area: tl.tensor,
    channels: tl.tensor,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the mean, unit and total variance, then K rows each of log weight, offset, variance."""
    entry = tl.minimum(tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), n - 1)
    n = n.to(tl.int64)
    correction = tl.load(outputs_at + entry)
    log_snr = tl.load(log_snr_at + entry // area % channels) + 2 * tl.load(outputs_at + n + entry)
    smooth = tl.load(smooth_at + entry) * (1 + tl.load(outputs_at + 2 * n + entry))
    gain = tl.sigmoid(tl.where(log_snr < -50, -50.0, log_snr))
    unit = tl.load(t_at) * tl.sqrt(gain)
    noisy = tl.load(noisy_at + entry)
    gap = noisy - smooth
    estimate = tl.where(gain < 0.5, smooth + gain * gap, noisy - (1 - gain) * gap)
    tl.store(result_at + entry, estimate + unit * correction)
    tl.store(result_at + n + entry, unit)

    row = tl.arange(0, ROWS)[:, None]
    cell, real = (3 + row) * n + entry[None, :], (row < K) & (entry >= 0)[None, :]
    logits = tl.load(outputs_at + cell, real, other=float("-inf"))
    logits -= tl.max(logits, 0)[None, :]
    log_weight = logits - tl.log(tl.sum(tl.exp(logits), 0))[None, :]
    weight, offset = tl.exp(log_weight), tl.load(outputs_at + K * n + cell, real, other=0.0)
    offset = unit[None, :] * (offset - tl.sum(weight * offset, 0)[None, :])
    log_scale = tl.load(outputs_at + 2 * K * n + cell, real, other=0.0)
    scale = unit[None, :] * tl.exp(clamp(log_scale, -8.0, 3.0))
    total = tl.sum(weight * (scale * scale + offset * offset), 0) + LEAST_VARIANCE
    tl.store(result_at + 2 * n + entry, total)
    tl.store(result_at + cell, log_weight, real)
    tl.store(result_at + K * n + cell, offset, real)
    tl.store(result_at + 2 * K * n + cell, scale * scale, real)


@triton.jit(do_not_specialize=["n", "area", "channels"])
def follow_kernel(
    y_at: tl.tensor,
    mean_at: tl.tensor,
    variance_at: tl.tensor,
    tau_at: tl.tensor,
    slope_at: tl.tensor,
    unit_at: tl.tensor,
    result_at: tl.tensor,
    n: tl.tensor,
    area: tl.tensor,
    channels: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Write the mean, with its chroma channels shifted."""
    entry = tl.minimum(tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), n - 1)
    channel, tau = entry // area % channels, tl.load(tau_at)
    luma = entry - channel * area
    y = tl.load(y_at + entry // area // channels * area + entry % area)
    variance = tl.load(variance_at + luma)
    surprise = (y - tl.load(mean_at + luma)) * tl.sqrt(variance) / (variance + tau * tau)
    move = (
        tl.load(slope_at + entry)
        * tl.load(unit_at + entry)
        * clamp(surprise, -FEATURE_LIMIT, FEATURE_LIMIT)
    )
    tl.store(result_at + entry, tl.load(mean_at + entry) + tl.where(channel > 0, move, 0.0))


@triton.jit(do_not_specialize=["n", "area", "channels"])
def feedback_kernel(
    y_at: tl.tensor,
    mean_at: tl.tensor,
    variance_at: tl.tensor,
    tau_at: tl.tensor,
    std_at: tl.tensor,
    result_at: tl.tensor,
    n: tl.tensor,
    area: tl.tensor,
    channels: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Write the estimates of x_0 and xi, and then the three features."""
    entry = tl.minimum(tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), n - 1)
    n, tau = n.to(tl.int64), tl.load(tau_at)
    mean, variance = tl.load(mean_at + entry), tl.load(variance_at + entry)
    gap = (tl.load(y_at + entry) - mean) / (variance + tau * tau)
    estimate = mean + variance * gap
    size, ratio = estimate / tl.load(std_at + entry // area % channels), estimate / (tau + FLOOR)
    tl.store(result_at + entry, estimate)
    tl.store(result_at + n + entry, tau * gap)
    tl.store(result_at + 2 * n + entry, clamp(size, -FEATURE_LIMIT, FEATURE_LIMIT))
    tl.store(
        result_at + 3 * n + entry, clamp(tl.sqrt(variance) * gap, -FEATURE_LIMIT, FEATURE_LIMIT)
    )
    tl.store(result_at + 4 * n + entry, tl.log(1 + ratio * ratio) / 2)


def mixture_head(
    outputs: Tensor, noisy: Tensor, smooth: Tensor, log_snr: Tensor, t: Tensor
) -> heads.Head:
    """The fused version of `heads.mixture_head`."""
    count = len(outputs) // 3 - 1
    constants = {"K": count, "ROWS": triton.next_power_of_2(count)}
    like = noisy
    # With a hint, log_snr differs between entries, so treat each entry as a separate channel.
    if log_snr.numel() > noisy.shape[1]:
        like, log_snr = noisy.reshape(1, -1, 1, 1), log_snr.expand_as(noisy)
    result = _launch(
        head_kernel, 3 * count + 3, like, outputs, noisy, smooth, log_snr, t, **constants
    ).view(-1, *noisy.shape)
    return heads.Head(*result[:3].unbind(), *result[3:].chunk(3))


def follow_luma(
    y: Tensor, mean: Tensor, variance: Tensor, tau: Tensor, slope: Tensor, unit: Tensor
) -> Tensor:
    """The fused version of `heads.follow_luma`."""
    return _launch(follow_kernel, 1, mean, y, mean, variance, tau, slope, unit)[0]


def feedback(
    y: Tensor, mean: Tensor, variance: Tensor, tau: Tensor, std: Tensor
) -> tuple[Tensor, Tensor]:
    """The fused version of `heads.feedback`."""
    result = _launch(feedback_kernel, 2 + heads.FEEDBACK_FEATURES, y, y, mean, variance, tau, std)
    return result[:2], result[2:]


def _launch(
    kernel: triton.JITFunction, rows: int, like: Tensor, *inputs: Tensor, **constants: int
) -> Tensor:
    """Run a kernel over the entries of `like`, and return its results, (rows, *like.shape)."""
    result, n = like.new_empty(rows, *like.shape), like.numel()
    sizes = n, like.shape[2] * like.shape[3], like.shape[1]
    with torch.cuda.device_of(like):
        kernel[(triton.cdiv(n, ENTRIES_PER_PROGRAM),)](
            *(x.contiguous() for x in inputs),
            result,
            *sizes,
            **constants,
            BLOCK=ENTRIES_PER_PROGRAM,
        )
    return result
