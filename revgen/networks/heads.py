"""The arithmetic around a ladder's heads: from outputs to a mixture, and from y to features."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revgen.core.compiling import compilable
from revgen.networks.basis import BAND_FLOOR

REACH = 4
LEAST_VARIANCE = 1e-12
FEEDBACK = 3
"""How many features describe each value that the decoder takes in."""


def bounded(features: Tensor) -> Tensor:
    """Inputs within REACH. Without this, one rare draw can widen the next, and so on for ever."""
    return features.clamp(-REACH, REACH)


def loudness(x: Tensor, noise: Tensor) -> Tensor:
    """The log of x's size against the noise, by which flat regions differ from faint texture."""
    return ((x / noise).square() + 1).log() / 2  # `log1p` takes ten times as long on a CPU.


def saturation(x: Tensor, t: Tensor) -> Tensor:
    """Two features of each noisy pixel (N, C, H, W) that may be pure black or pure white.

    The first is the noise that it would then hold, and the second is -1 for black and 1 for white.
    Many pixels of real images are saturated, and in faint noise no linear layer could tell them.
    """
    black, white = (x + 1) / t, (x - 1) / t
    dark, light = ((z.square().clamp(max=400) / -12).exp() / (1 + 4 * t**2) for z in (black, white))
    return torch.cat([black * dark + white * light, light - dark], 1)


def smooth_bands(low: Tensor, ones: Tensor) -> list[Tensor]:
    """The four bands that a low band implies, if the image is a plane around each of its entries.

    `ones` is the low band of an image of ones, which weighs unpaired rows and columns.
    """
    x, zero = F.pad(low / ones, (1, 1, 1, 1), "replicate"), torch.zeros_like(low)
    across, down = x[..., 1:-1, :-2] - x[..., 1:-1, 2:], x[..., :-2, 1:-1] - x[..., 2:, 1:-1]
    return [zero, *(zero.addcmul(slope, ones, value=1 / 8) for slope in (across, down)), zero]


def wiener(noisy: Tensor, t: Tensor, log_snr: Tensor, smooth: Tensor) -> tuple[Tensor, Tensor]:
    """The Wiener filter's estimate of a band, and the spread of its error.

    `log_snr` is the log of the band's variance over t^2. The filter shrinks towards `smooth`, what
    the coarser levels imply, so that a flat region shows no Haar blocks.
    """
    gain = log_snr.clamp(min=-50).sigmoid()
    return smooth.lerp(noisy, gain), t * gain.sqrt()


def corrected_wiener(
    noisy: Tensor, t: Tensor, log_snr: Tensor, smooth: Tensor, outputs: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """The same, as the network's `outputs` adjust it.

    They are a correction in units of the error, the log of a local factor on the band's spread,
    and what to add of `smooth`.
    """
    correction, log_spread, more_smooth = outputs
    smooth = smooth.addcmul(smooth, more_smooth)
    estimate, error = wiener(noisy, t, log_snr.add(log_spread, alpha=2), smooth)
    return estimate.addcmul(error, correction), error


def wiener_error(std: Tensor, t: Tensor) -> Tensor:
    """The error of the best linear estimate of a signal of spread `std` in noise of level t."""
    return std * t * (std**2 + t**2).rsqrt()


def mixture(outputs: Tensor, unit: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Log weights, offsets of mean zero, and variances, from 3 K outputs that are in `unit`s."""
    logits, offset, log_scale = outputs.chunk(3)
    variance = (unit * log_scale.clamp(-8, 3).exp()).square()
    if len(logits) == 1:
        zero = torch.zeros_like(logits)
        return zero, zero, variance
    log_weight = logits.log_softmax(0)
    return log_weight, unit * (offset - (log_weight.exp() * offset).sum(0)), variance


def total_variance(
    log_weight: Tensor, offset: Tensor, variance: Tensor, noise: Tensor | float = LEAST_VARIANCE
) -> Tensor:
    """The variance of a whole mixture, plus that of some independent noise."""
    if len(variance) == 1:
        return variance[0] + noise
    return (log_weight.exp() * variance.addcmul(offset, offset)).sum(0) + noise


class Head(NamedTuple):
    """A mixture for each coefficient of a band. The last three fields are a `Prediction`'s.

    Attributes:
        unit: The spread of the Wiener filter's error, in which the head's outputs are measured.
        total_variance: The whole mixture's variance.
    """

    mean: Tensor
    unit: Tensor
    total_variance: Tensor
    log_weight: Tensor
    offset: Tensor
    variance: Tensor


@compilable
def mixture_head(
    outputs: Tensor, noisy: Tensor, smooth: Tensor, log_snr: Tensor, t: Tensor
) -> Head:
    """From the three outputs of `corrected_wiener` and the 3 K of `mixture`."""
    for_filter, for_mixture = outputs.split([3, len(outputs) - 3])
    mean, unit = corrected_wiener(noisy, t, log_snr, smooth, for_filter.unbind())
    parts = mixture(for_mixture, unit)
    return Head(mean, unit, total_variance(*parts), *parts)


@compilable
def follow_luma(
    y: Tensor, mean: Tensor, variance: Tensor, tau: Tensor, slope: Tensor, unit: Tensor
) -> Tensor:
    """The mean of all channels, with chroma's moved by `slope` units times luma's surprise.

    y is luma's, and the surprise is that of `feedback`.
    """
    (luma, chroma), variance = mean.split([1, mean.shape[1] - 1], 1), variance[:, :1]
    surprise = bounded((y - luma) * variance.sqrt() / variance.addcmul(tau, tau))
    return torch.cat([luma, chroma.addcmul((slope * unit)[:, 1:], surprise)], 1)


@compilable
def feedback(
    y: Tensor, mean: Tensor, variance: Tensor, tau: Tensor, std: Tensor
) -> tuple[Tensor, Tensor]:
    """What y = x_0 + tau xi says of x_0 and xi, and FEEDBACK features of it for the decoder.

    With gap = (y - mean) / (variance + tau^2), the best linear estimates are
    x_0 = mean + variance gap and xi = tau gap. The features are that x_0's size, the surprise
    sqrt(variance) gap, and its loudness. Both results are stacked on a new first axis.
    """
    gap = (y - mean) / variance.addcmul(tau, tau)
    estimate, surprise = mean.addcmul(variance, gap), bounded(variance.sqrt() * gap)
    features = bounded(estimate / std), surprise, loudness(estimate, tau + BAND_FLOOR)
    return torch.stack([estimate, tau * gap]), torch.stack(features)


def planes(layer: nn.Linear, h: Tensor) -> Tensor:
    """A layer's outputs on features (N, rows, columns, width), as (outputs, N, rows, columns)."""
    return torch.addmm(layer.bias[:, None], layer.weight, h.flatten(0, 2).T).view(-1, *h.shape[:3])
