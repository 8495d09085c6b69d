"""The fixed formulas around the ladder's layers, which have no weights of their own.

They compute the input features, turn a head's outputs into a Gaussian mixture, and turn sampled
values into features for the decoder. A head does not predict x_0 directly. It adjusts a Wiener
filter, the best linear denoiser of a band, so that its outputs are of order 1 at any noise level.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revgen.core.compiling import compilable
from revgen.networks.basis import BAND_FLOOR

FEATURE_LIMIT = 4
LEAST_VARIANCE = 1e-12
FEEDBACK_FEATURES = 3
"""The number of features by which each sampled value is fed back into the decoder."""


def bounded(features: Tensor) -> Tensor:
    """Clip features, or else one outlier can widen the next distribution, and so on without end."""
    return features.clamp(-FEATURE_LIMIT, FEATURE_LIMIT)


def log_magnitude(x: Tensor, noise: Tensor) -> Tensor:
    """The log of x's magnitude over the noise, which tells flat regions from faint texture."""
    return ((x / noise).square() + 1).log() / 2  # `log1p` takes ten times as long on a CPU.


def saturation(x: Tensor, t: Tensor) -> Tensor:
    """Two features of each noisy pixel (N, C, H, W) that detect pure black and pure white.

    The first is the noise that the pixel would hold if it were saturated. The second is near -1 for
    black and near 1 for white. Both fade to 0 for other pixels. Many pixels of real images are
    saturated, and at low noise a linear layer could not pick them out.
    """
    black, white = (x + 1) / t, (x - 1) / t
    dark, light = ((z.square().clamp(max=400) / -12).exp() / (1 + 4 * t**2) for z in (black, white))
    return torch.cat([black * dark + white * light, light - dark], 1)


def smooth_bands(low: Tensor, ones: Tensor) -> list[Tensor]:
    """Predict a level's details from its low band, assuming that the image is locally linear.

    Returns four bands, of which the low and the diagonal one are zero. `ones` is the low band of an
    image of ones, which corrects for unpaired rows and columns.
    """
    x, zero = F.pad(low / ones, (1, 1, 1, 1), "replicate"), torch.zeros_like(low)
    across, down = x[..., 1:-1, :-2] - x[..., 1:-1, 2:], x[..., :-2, 1:-1] - x[..., 2:, 1:-1]
    return [zero, *(zero.addcmul(slope, ones, value=1 / 8) for slope in (across, down)), zero]


def wiener(noisy: Tensor, t: Tensor, log_snr: Tensor, smooth: Tensor) -> tuple[Tensor, Tensor]:
    """The Wiener filter's estimate of a band, and the standard deviation of its error.

    `log_snr` is the log of the band's variance over t^2. The filter shrinks towards `smooth`, the
    prediction of `smooth_bands`, rather than towards zero, so that gradients do not look blocky.
    """
    gain = log_snr.clamp(min=-50).sigmoid()
    return smooth.lerp(noisy, gain), t * gain.sqrt()


def corrected_wiener(
    noisy: Tensor, t: Tensor, log_snr: Tensor, smooth: Tensor, outputs: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """The results of `wiener`, adjusted by three `outputs` of the network.

    The outputs are an additive correction in units of the filter's error, the log of a local factor
    on the band's standard deviation, and a local factor on `smooth`, less 1.
    """
    correction, log_spread, more_smooth = outputs
    smooth = smooth.addcmul(smooth, more_smooth)
    estimate, error = wiener(noisy, t, log_snr.add(log_spread, alpha=2), smooth)
    return estimate.addcmul(error, correction), error


def wiener_error(std: Tensor, t: Tensor) -> Tensor:
    """The RMS error of the best linear estimate of a signal of this `std`, at noise level t."""
    return std * t * (std**2 + t**2).rsqrt()


def mixture(outputs: Tensor, unit: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Turn 3 K outputs into the log weights, offsets and variances of K Gaussians.

    Offsets and standard deviations are multiples of `unit`. The offsets' weighted mean is zero.
    """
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
    """The variance of a whole mixture, plus `noise`, the variance of some independent noise."""
    if len(variance) == 1:
        return variance[0] + noise
    return (log_weight.exp() * variance.addcmul(offset, offset)).sum(0) + noise


class Head(NamedTuple):
    """A mixture for each coefficient of a band. The last three fields are as in `Prediction`.

    Attributes:
        unit: The standard deviation of the Wiener filter's error, which scales the head's outputs.
        total_variance: The variance of the whole mixture.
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
    """Build a band's mixtures from 3 outputs for `corrected_wiener` and 3 K for `mixture`."""
    for_filter, for_mixture = outputs.split([3, len(outputs) - 3])
    mean, unit = corrected_wiener(noisy, t, log_snr, smooth, for_filter.unbind())
    parts = mixture(for_mixture, unit)
    return Head(mean, unit, total_variance(*parts), *parts)


@compilable
def follow_luma(
    y: Tensor, mean: Tensor, variance: Tensor, tau: Tensor, slope: Tensor, unit: Tensor
) -> Tensor:
    """Shift the chroma channels of `mean`, now that luma's y has been sampled.

    The shift is `slope` times `unit` times luma's surprise, as `feedback` defines it.
    """
    (luma, chroma), variance = mean.split([1, mean.shape[1] - 1], 1), variance[:, :1]
    surprise = bounded((y - luma) * variance.sqrt() / variance.addcmul(tau, tau))
    return torch.cat([luma, chroma.addcmul((slope * unit)[:, 1:], surprise)], 1)


@compilable
def feedback(
    y: Tensor, mean: Tensor, variance: Tensor, tau: Tensor, std: Tensor
) -> tuple[Tensor, Tensor]:
    """Update the estimates after seeing y = x_0 + tau xi, and compute features for the decoder.

    With gap = (y - mean) / (variance + tau^2), the best linear estimates are x_0 = mean + variance
    gap and xi = tau gap.

    Returns:
        Those two estimates, stacked on a new first axis, and three features stacked likewise:
        x_0 / std, the "surprise" sqrt(variance) gap, and the `log_magnitude` of x_0.
    """
    gap = (y - mean) / variance.addcmul(tau, tau)
    estimate, surprise = mean.addcmul(variance, gap), bounded(variance.sqrt() * gap)
    features = bounded(estimate / std), surprise, log_magnitude(estimate, tau + BAND_FLOOR)
    return torch.stack([estimate, tau * gap]), torch.stack(features)


def planes(layer: nn.Linear, h: Tensor) -> Tensor:
    """Apply a linear layer to features (N, rows, columns, width): (outputs, N, rows, columns)."""
    return torch.addmm(layer.bias[:, None], layer.weight, h.flatten(0, 2).T).view(-1, *h.shape[:3])
