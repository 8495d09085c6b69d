"""The ladder as a conditioner, which makes a whole coarse-to-fine reverse step in one network pass.

Write X = x_0 + t n for the state at level t, rescaled. For a step of (1) from s up to t, with
1/tau^2 = 1/s^2 - 1/t^2,

    u = slope (X_next - y),    slope = sqrt(t^2 - s^2) / t^2,    y = x_0 + tau xi,

where xi is standard normal and independent of x_0 and X_next. The network predicts a mixture for
x_0, and adding tau^2 to its variances gives the law of y, hence of u. All of this holds for Haar
coefficients as it does for pixels, because the basis is orthonormal.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from revgen.core.diffusion import Diffusion
from revgen.core.mixture import Mixture
from revgen.core.walk import Conditioner, Groups, Law, walk
from revgen.networks import blocks as network, haar
from revgen.networks.ladder import BAND_FLOOR, Ladder

LEAST_VARIANCE = 1e-12

Top = tuple[Tensor, Tensor]
"""What a climb ends with: the decoder's last features, and the finest level's estimate of x_0."""


@dataclass
class Prediction:
    """The law of one group of x_0, less the centre.

    Attributes:
        outputs: Logits, offsets and log scales of the components, on the first axis.
        unit: What those offsets and scales are measured in.
        mean: The mixture's mean.
        weak_mean: The same mean from a linear head that bypasses the decoder.
        noisy: The group's entries of X_next.
    """

    outputs: Tensor
    unit: Tensor
    mean: Tensor
    weak_mean: Tensor
    noisy: Tensor

    @functools.cached_property
    def components(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each component's log weight, its mean less the mixture's, and its variance."""
        logits, offset, log_scale = self.outputs.chunk(3)
        log_weight = logits.log_softmax(0)
        offset = self.unit * (offset - (log_weight.exp() * offset).sum(0))
        return log_weight, offset, (self.unit * log_scale.clamp(-8, 3).exp()) ** 2

    def variance(self) -> Tensor:
        """The whole mixture's."""
        log_weight, offset, variance = self.components
        return (log_weight.exp() * variance.addcmul(offset, offset)).sum(0) + LEAST_VARIANCE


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


class HaarConditioner(Conditioner):
    """A conditioner whose entries are the Haar coefficients of images (N, C, H, W)."""

    event_dims = 3

    def to_entries(self, u: Tensor) -> Tensor:
        return haar.transform(u)

    def from_entries(self, entries: Tensor) -> Tensor:
        return haar.inverse(entries)


@dataclass(frozen=True)
class LadderStart(HaarConditioner):
    """The law of the state at the highest level t: Gaussian, with each band's own spread."""

    ladder: Ladder
    t: float

    def groups(self, x_next: None) -> Groups[Law, None]:
        finest, *coarser = self.ladder.levels
        std = finest.std.clone()
        for level in coarser:
            std[:, : level.size[0], : level.size[1]] = level.std
        shrink = (1 + self.t**2) ** -0.5
        mean = shrink * haar.transform(self.ladder.centre.expand_as(std))[None, None]
        scale = shrink * (std**2 + self.t**2).sqrt()[None, None]
        yield (...,), Mixture(torch.zeros_like(mean), mean, scale)

    def decode(self, x_next: Tensor | None, z: Tensor) -> Tensor:
        """The state, in the network's type and on its device, as the steps need it."""
        return super().decode(x_next, z.to(self.ladder.centre))


class LadderConditioner(HaarConditioner):
    """The ladder's law of u for one step of the diffusion, or for another step for each image.

    Guidance moves each mixture as a whole, so it stays a monotone cdf.

    Args:
        ladder: The network.
        diffusion: The step. Its levels are floats or have the shape (N, 1, 1, 1).
        guidance: w, for a move of (w - 1)(mean - weak mean).
        label: The number of the class, or one for each image. -1 is the null class.
        class_guidance: c, for a move of c (mean - the null class's mean). It takes a second pass.
    """

    def __init__(
        self,
        ladder: Ladder,
        diffusion: Diffusion,
        guidance: float = 1.0,
        label: Tensor | int = -1,
        class_guidance: float = 0.0,
    ) -> None:
        self.ladder, self.diffusion, self.label = ladder, diffusion, label
        self.guidance, self.class_guidance = guidance, class_guidance
        zero = ladder.centre.new_zeros(1, 1, 1, 1)
        self.s, self.t = zero + diffusion.s, zero + diffusion.t
        self.slope = (self.t**2 - self.s**2).sqrt() / self.t**2
        self.tau = self.s / (self.slope * self.t)
        # The noise level of the last state that the network sees, and so of its mean of x_0.
        self.known_noise = self.s if ladder.autoregressive else self.t

    def groups(self, x_next: Tensor) -> Groups[Law, Top]:
        own, null = self.climb(x_next), None
        if self.class_guidance:
            null = LadderConditioner(self.ladder, self.diffusion).climb(x_next)
        u: Any = None
        while True:
            try:
                index, p = own.send(u)
            except StopIteration as end:
                return end.value
            mean = torch.lerp(p.weak_mean, p.mean, self.guidance)
            if null is not None:
                mean = mean + self.class_guidance * (p.mean - null.send(u)[1].mean)
            log_weight, offset, variance = p.components
            factor = self.slope * self.ladder.temperature[index].where(self.s == 0, 1)
            scale = factor * (variance + self.tau**2).sqrt()
            u = yield index, Mixture(log_weight, self.slope * (p.noisy - mean - offset), scale)

    def denoise(self, x_next: Tensor, z: Tensor) -> Tensor:
        """The mean of x_0 given the x that this step reaches from z, in the same network pass.

        A ladder that is not autoregressive never sees that x, so gives the mean given x_next.
        """
        h, estimate = walk(self.groups(x_next), lambda index, law: law.decode(z[index]))
        return self.ladder.finish(h, estimate, self.known_noise)

    def climb(self, x_next: Tensor) -> Groups[Prediction, Top]:
        """Yield each group's prediction, coarsest first, and take in its values of u."""
        ladder, t = self.ladder, self.t
        pyramid, skips = ladder.features(x_next * (1 + t**2).sqrt(), t, self.tau, self.label)
        known = x_next.new_zeros(2, *x_next.shape)  # the means of x_0 and of xi, given y so far
        h = skips[-1]
        for level, noisy, skip in reversed(list(zip(ladder.levels, pyramid, skips, strict=True))):
            if level is not ladder.levels[-1]:
                low = known[..., : level.grid[0], : level.grid[1]]
                low.copy_(haar.merge(low))
                skip = skip + level.read_low(*low)
                h = skip + network.unfold(level.up(h), level.grid)
            h = yield from self._climb_level(level, noisy, skip, h, known)
        return h, known[0]

    def _climb_level(
        self, level: network.Level, noisy: Tensor, skip: Tensor, h: Tensor, known: Tensor
    ) -> Groups[Prediction, Tensor]:
        """The bands of one level. Fills in `known`, and returns the decoder's features."""
        channels, log_snr = noisy.shape[1], 2 * (level.std / self.t).log()
        smooth = haar.smooth(known[0, ..., : level.grid[0], : level.grid[1]], level.constant)
        plain, plain_error = wiener(noisy, self.t, log_snr, smooth)
        weak = network.planes(level.weak, skip.detach())  # It must not shape the encoder.
        for rung, to_weak in itertools.zip_longest(level.rungs, level.weak_seen):
            h, (own, weak) = rung.block(h), weak.split([channels, len(weak) - channels])
            seen = noisy.new_zeros(network.SEEN, channels, len(noisy), *level.grid)
            surprise = None
            for head in rung.heads:  # luma, then chroma
                at, here = head.index, noisy[head.index]
                for_mixture, for_filter = self._split(head(h).to(here), surprise)
                mean, unit = corrected_wiener(here, self.t, log_snr[at], smooth[at], for_filter)
                weak_mean = plain[at] + plain_error[at] * head.crop(own[head.colours])
                prediction = Prediction(for_mixture, unit, mean, weak_mean, here)

                u = yield at, prediction

                estimate, xi, surprise = self._update(prediction, u)
                known[at] = torch.stack([estimate, xi])
                size = network.bounded(estimate / level.std[at])
                loudness = network.loudness(estimate, self.tau + BAND_FLOOR)
                head.crop(seen[:, head.colours]).copy_(torch.stack([size, surprise, loudness]))
            h = rung(h, seen := seen.flatten(0, 1))
            if to_weak is not None:
                weak = weak + (to_weak @ seen.flatten(1)).view_as(weak)
        return h

    def _split(self, out: Tensor, luma_surprise: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """A head's outputs for the mixture, and those for `corrected_wiener`."""
        count = 3 * self.ladder.components
        for_mixture, for_filter = out.split([count, len(out) - count])
        correction, *others = for_filter.unbind()
        if luma_surprise is not None:
            correction = correction.addcmul(others.pop(), luma_surprise)
        return for_mixture, [correction, *others]

    def _update(self, p: Prediction, u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The best linear estimates of x_0 and xi from y, and how far y moved the first.

        y = X_next - u / slope,    gap = (y - mean) / (variance + tau^2)
        x_0 = mean + variance gap,    xi = tau gap,    surprise = sqrt(variance) gap
        """
        with torch.no_grad():
            mean, variance = p.mean.detach(), p.variance()
        gap = (p.noisy - u / self.slope - mean) / (variance + self.tau**2)
        if not self.ladder.autoregressive:
            gap = torch.zeros_like(gap)
        return mean.addcmul(variance, gap), self.tau * gap, network.bounded(variance.sqrt() * gap)
