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
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from revgen.core.diffusion import Diffusion
from revgen.core.mixture import Mixture
from revgen.core.walk import Conditioner, Groups, Law, walk
from revgen.learned import haar, network
from revgen.learned.ladder import BAND_FLOOR, Ladder, wiener_error

LEAST_VARIANCE = 1e-12


@dataclass
class Prediction:
    """The law of one group of x_0, less the centre.

    Attributes:
        mixture: Logits, offsets and log scales of the components, on the first axis.
        unit: What those offsets and scales are measured in.
        mean: The mixture's mean.
        weak_mean: The same mean from a linear head that bypasses the decoder.
        noisy: The group's entries of X_next.
    """

    mixture: Tensor
    unit: Tensor
    mean: Tensor
    weak_mean: Tensor
    noisy: Tensor

    @functools.cached_property
    def components(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each component's log weight, its mean less the mixture's, and its variance."""
        logits, offset, log_scale = self.mixture.chunk(3)
        log_weight = logits.log_softmax(0)
        offset = self.unit * (offset - (log_weight.exp() * offset).sum(0))
        return log_weight, offset, (self.unit * log_scale.clamp(-8, 3).exp()) ** 2

    def variance(self) -> Tensor:
        """The whole mixture's."""
        log_weight, offset, variance = self.components
        return (log_weight.exp() * variance.addcmul(offset, offset)).sum(0) + LEAST_VARIANCE


def corrected_wiener(
    noisy: Tensor, t: Tensor, odds: Tensor, smooth: Tensor, outputs: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """The error of a Wiener filter, and its estimate plus a multiple of that error.

    The filter shrinks towards `smooth`, what the coarser levels imply, so that a flat region shows
    no Haar blocks. `odds` is the log of the band's variance over t^2. The network's `outputs` are
    that multiple, the log of a local factor on the band's spread, and what to add of `smooth`.
    """
    correction, log_spread, more_smooth = outputs
    gain = odds.add(log_spread, alpha=2).clamp(min=-50).sigmoid()
    unit = t * gain.sqrt()
    return unit, smooth.addcmul(smooth, more_smooth).lerp(noisy, gain).addcmul(unit, correction)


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
        # The level of the last state that the network sees, and so of its mean of x_0.
        self.seen_level = self.s if ladder.autoregressive else self.t

    def groups(self, x_next: Tensor) -> Groups[Law, Any]:
        own = self.climb(x_next)
        null = self.class_guidance and LadderConditioner(self.ladder, self.diffusion).climb(x_next)
        u: Any = None
        while True:
            try:
                index, p = own.send(u)
            except StopIteration as end:
                return end.value
            mean = torch.lerp(p.weak_mean, p.mean, self.guidance)
            if null:
                mean = mean + self.class_guidance * (p.mean - null.send(u)[1].mean)
            log_weight, offset, variance = p.components
            factor = self.slope * self.ladder.temperature[index].where(self.s == 0, 1)
            scale = factor * (variance + self.tau**2).sqrt()
            u = yield index, Mixture(log_weight, self.slope * (p.noisy - mean - offset), scale)

    def denoise(self, x_next: Tensor, z: Tensor) -> Tensor:
        """The mean of x_0 given the x that this step reaches from z, in the same network pass.

        A ladder that is not autoregressive never sees that x, so gives the mean given x_next.
        """
        return walk(self.groups(x_next), lambda index, law: law.decode(z[index]))()

    def climb(self, x_next: Tensor) -> Groups[Prediction, Callable[..., Tensor]]:
        """Yield each group's prediction, coarsest first, and take in its values of u.

        Returns:
            A function that gives the mean of x_0 given x, for all images or a slice of them.
        """
        ladder, t = self.ladder, self.t
        pyramid, skips = ladder.features(x_next * (1 + t**2).sqrt(), t, self.tau, self.label)
        # What the groups so far say of x_0: its estimate, and y less that estimate, over tau.
        known = x_next.new_zeros(2, *x_next.shape)
        h = skips[-1]
        for level, noisy, skip in reversed(list(zip(ladder.levels, pyramid, skips, strict=True))):
            if level is not ladder.levels[-1]:
                low = known[..., : level.grid[0], : level.grid[1]]
                low.copy_(haar.merge(low))
                skip = skip + level.read_low(*low)
                h = skip + network.unfold(level.up(h), level.grid)
            h = yield from self._climb_level(level, noisy, skip, h, known)

        return lambda rows=slice(None): ladder.finish(
            h[rows], known[0, rows], self.seen_level[rows]
        )

    def _climb_level(
        self, level: network.Level, noisy: Tensor, skip: Tensor, h: Tensor, known: Tensor
    ) -> Groups[Prediction, Tensor]:
        """The bands of one level. Fills in `known`, and returns the decoder's features."""
        channels, odds = noisy.shape[1], 2 * (level.std / self.t).log()
        smooth = haar.smooth(known[0, ..., : level.grid[0], : level.grid[1]], level.constant)
        weak_unit, weak_wiener = wiener_error(level.std, self.t), smooth.lerp(noisy, odds.sigmoid())
        weak = network.planes(level.weak, skip.detach())  # It must not shape the encoder.
        for rung, to_weak in itertools.zip_longest(level.rungs, level.weak_seen):
            h, (own, weak) = rung.block(h), weak.split([channels, len(weak) - channels])
            seen = noisy.new_zeros(network.SEEN, channels, len(noisy), *level.grid)
            surprise = None
            for head in rung.heads:
                at, here = head.index, noisy[head.index]
                mixture, outputs = self._outputs(head(h).to(here), surprise)
                unit, mean = corrected_wiener(here, self.t, odds[at], smooth[at], outputs)
                weak_mean = weak_wiener[at] + weak_unit[at] * head.crop(own[head.colours])
                prediction = Prediction(mixture, unit, mean, weak_mean, here)
                estimate, surprise, rest = self._update(prediction, (yield at, prediction))
                known[at] = torch.stack([estimate, rest])
                loudness = network.loudness(estimate, self.tau + BAND_FLOOR)
                features = torch.stack(
                    [network.bounded(estimate / level.std[at]), surprise, loudness]
                )
                head.crop(seen[:, head.colours]).copy_(features)
            h = rung(h, seen := seen.flatten(0, 1))
            if to_weak is not None:
                weak = weak + (to_weak @ seen.flatten(1)).view_as(weak)
        return h

    def _outputs(self, out: Tensor, luma_surprise: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """A head's outputs for the mixture, and those for `corrected_wiener`."""
        count = 3 * self.ladder.components
        mixture, rest = out.split([count, len(out) - count])
        correction, *others = rest.unbind()
        if luma_surprise is not None:
            correction = correction.addcmul(others.pop(), luma_surprise)
        return mixture, [correction, *others]

    def _update(self, p: Prediction, u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The linear estimate of x_0 from y; its move, in prior spreads; (y - estimate) / tau."""
        with torch.no_grad():
            mean, variance = p.mean.detach(), p.variance()
        gap = (p.noisy - u / self.slope - mean) / (variance + self.tau**2)
        if not self.ladder.autoregressive:
            gap = torch.zeros_like(gap)
        surprise = network.bounded(variance.sqrt() * gap)
        return mean.addcmul(variance, gap), surprise, self.tau * gap
