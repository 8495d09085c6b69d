"""The ladder: a conditioner that makes a whole coarse-to-fine reverse step in one network pass.

Write X = x_0 + t n for the state at level t, rescaled. For a step of (1) from s up to t, with
1/tau^2 = 1/s^2 - 1/t^2,

    u = slope (X_next - y),    slope = sqrt(t^2 - s^2) / t^2,    y = x_0 + tau xi,

where xi is standard normal and independent of x_0 and X_next. The network predicts a mixture for
x_0, and adding tau^2 to its variances gives the law of y, hence of u. All of this holds for Haar
coefficients as it does for pixels, because the basis is orthonormal.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revgen.core.diffusion import Diffusion, Schedule
from revgen.core.mixture import Mixture
from revgen.core.walk import Conditioner, Groups, Index, L, Law, walk
from revgen.learned import haar, network

BAND_FLOOR = 0.01
"""The least spread of a band, about one 8-bit level, so that constant bands divide safely."""
PIXEL_FLOOR = 0.05


class Ladder(nn.Module):
    """A U-Net whose decoder emits the law of one group of Haar coefficients after another.

    Attributes:
        centre: The data's mean in each channel, (C, 1, 1).
        spread: The data's standard deviation about that mean.
        temperature: A factor on the scales of the step down to the image, for each coefficient.
        labels: What each class adds to the embedding, and to the encoder at each level.
    """

    centre: Tensor
    spread: Tensor
    temperature: Tensor

    def __init__(
        self, shape: Sequence[int], widths: Sequence[int], components: int, classes: int
    ) -> None:
        super().__init__()
        channels, sizes = shape[0], haar.sizes(*shape[1:])
        each = [widths[min(i, len(widths) - 1)] for i in range(len(sizes))]
        neighbours = zip([None, *each[:-1]], each, [*each[1:], None], strict=True)
        self.components = components
        self.register_buffer("centre", torch.zeros(channels, 1, 1))
        self.register_buffer("spread", torch.ones(()))
        self.register_buffer("temperature", torch.ones(*shape))
        self.embedding = network.Embedding()
        self.levels = cast(
            list[network.Level],
            nn.ModuleList(
                network.Level(channels, size, trio, components)
                for size, trio in zip(sizes, neighbours, strict=True)
            ),
        )
        self.label_sizes = [network.EMBEDDING, *each]
        self.labels = nn.Parameter(torch.zeros(classes, sum(self.label_sizes))) if classes else None
        self.tail = network.Block(each[0], self.levels[0].grid)
        self.tail_head = network.zero_linear(each[0], 4 * channels)

    def measure(self, x_0: Tensor) -> Schedule:
        """Take the data's statistics from a sample, and return noise levels that suit them."""
        self.centre.copy_(x_0.mean((0, 2, 3)).view(-1, 1, 1))
        x_0 = x_0 - self.centre
        self.spread.copy_(x_0.square().mean().sqrt().clamp(min=PIXEL_FLOOR))
        for level, coefficients in zip(self.levels, haar.pyramid(x_0), strict=True):
            for band in haar.bands(*level.size):
                power = coefficients[..., band[0], band[1]].square().mean((0, 2, 3))
                level.std[:, band[0], band[1]] = power.sqrt().clamp(min=BAND_FLOOR).view(-1, 1, 1)
        # The highest levels must drown the widest band, whose spread grows with the image's side.
        spread = float(self.spread)
        widest = max(spread, *(float(level.std.max()) for level in self.levels))
        return Schedule(lowest=spread / 7, knee=0.85 * widest, highest=25 * widest)

    def encode(
        self, pyramid: list[Tensor], t: Tensor, tau: Tensor, label: Tensor | int
    ) -> tuple[Tensor, list[Tensor]]:
        """The embedding, and the encoder's features at each level, finest first."""
        embedding, biases = self.embedding(t, tau), [level.position for level in self.levels]
        if self.labels is not None:
            row = F.pad(self.labels, (0, 0, 0, 1))[label]  # The null class, -1, adds nothing.
            extra, *each = row.view(-1, 1, 1, row.shape[-1]).split(self.label_sizes, -1)
            embedding = embedding + extra.to(embedding.dtype)
            biases = [a + b for a, b in zip(biases, each, strict=True)]
        skips: list[Tensor] = []
        for level, noisy, bias in zip(self.levels, pyramid, biases, strict=True):
            h = level.read(network.stack_bands(noisy * (level.std**2 + t**2).rsqrt()))
            if skips:
                h = h + level.down(network.fold(skips[-1]))
            skips.append(level.encoder(h + bias.to(h.dtype), embedding))
        return embedding, skips


class Prediction(NamedTuple):
    """The law of one group of x_0, less the centre. Components lie on the first axis.

    Attributes:
        log_weight, offset, variance: The components, with means relative to `mean`.
        mean: The mixture's mean.
        weak_mean: The same mean from a linear head that bypasses the decoder.
        noisy: The group's entries of X_next.
    """

    log_weight: Tensor
    offset: Tensor
    variance: Tensor
    mean: Tensor
    weak_mean: Tensor
    noisy: Tensor


def wiener_error(std: Tensor, level: Tensor) -> Tensor:
    """The error of the best linear estimate of a signal of spread `std` in noise of this level."""
    return std * level * (std**2 + level**2).rsqrt()


class HaarConditioner(Conditioner):
    """A conditioner whose entries are the Haar coefficients of images (N, C, H, W)."""

    event_dims = 3

    def to_entries(self, u: Tensor) -> Tensor:
        return haar.transform(u)

    def from_entries(self, entries: Tensor) -> Tensor:
        return haar.inverse(entries)


@dataclass(frozen=True)
class FirstState(HaarConditioner):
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


class LadderStep(HaarConditioner):
    """The ladder's law of u for one step of the diffusion, or for another step for each image.

    Args:
        ladder: The network.
        diffusion: The step. Its levels are floats or have the shape (N, 1, 1, 1).
        guidance: w. Each mixture moves by (w - 1)(mean - weak mean), and stays a monotone cdf.
        label: The number of the class, or one for each image. -1 is the null class.
    """

    def __init__(
        self, ladder: Ladder, diffusion: Diffusion, guidance: float = 1.0, label: Tensor | int = -1
    ) -> None:
        self.ladder, self.guidance, self.label = ladder, guidance, label
        zero = ladder.centre.new_zeros(1, 1, 1, 1)
        self.s, self.t = zero + diffusion.s, zero + diffusion.t
        self.slope = (self.t**2 - self.s**2).sqrt() / self.t**2
        self.tau = self.s / (self.slope * self.t)

    def groups(self, x_next: Tensor) -> Groups[Law, Any]:
        return self.climb(x_next, self._law_of_noise)

    def denoise(self, x_next: Tensor, z: Tensor) -> Tensor:
        """The mean of x_0 given the x that this step reaches from z, in the same network pass."""
        return walk(self.groups(x_next), lambda index, law: law.decode(z[index]))()

    def climb(
        self, x_next: Tensor, law: Callable[[Index, Prediction], L]
    ) -> Groups[L, Callable[..., Tensor]]:
        """Yield `law` of each group's prediction, coarsest first, and take in its values of u.

        Returns:
            A function that gives the mean of x_0 given x, for all images or a slice of them.
        """
        ladder, t = self.ladder, self.t
        pyramid = haar.pyramid(x_next * (1 + t**2).sqrt() - ladder.centre)
        embedding, skips = ladder.encode(pyramid, t, self.tau, self.label)
        # What the groups so far say of x_0: its estimate, and y less that estimate, over tau.
        known = x_next.new_zeros(2, *x_next.shape)
        h = skips[-1]
        for level, noisy, skip in reversed(list(zip(ladder.levels, pyramid, skips, strict=True))):
            if level is not ladder.levels[-1]:
                low = known[..., : level.grid[0], : level.grid[1]]
                low.copy_(haar.merge(low))
                low = torch.cat([low[0] / level.std[:, :1, :1], low[1]], 1)
                skip = skip + level.read_low(low.permute(0, 2, 3, 1).contiguous())
                h = skip + network.unfold(level.up(h), level.grid)
            side = level.aside(skip.detach())  # The weak head must not shape the encoder.
            unit = wiener_error(level.std, t)
            wiener = (unit / t) ** 2 * noisy
            for rung in cast(list[network.Rung], level.rungs):
                at, h = rung.index, rung.block(h, embedding)
                prediction = self._predict(rung.emit(h, side), unit[at], wiener[at], noisy[at])
                u = yield at, law(at, prediction)
                estimate, surprise, rest = self._update(prediction, u)
                known[at] = torch.stack([estimate, rest])
                seen = rung.as_features(
                    torch.stack([estimate / level.std[at], surprise]), level.grid
                )
                h, side = h + rung.take(seen), torch.cat([side, seen], -1)

        def mean_of_x_0(rows: slice = slice(None)) -> Tensor:
            finest = ladder.levels[0]
            out = ladder.tail_head(ladder.tail(h[rows], embedding[rows]))
            correction = wiener_error(finest.std, self.s[rows]) * network.unstack_bands(
                out, finest.size
            )
            return haar.from_luma_chroma(haar.merge(known[0, rows] + correction)) + ladder.centre

        return mean_of_x_0

    def _predict(self, out: Tensor, unit: Tensor, wiener: Tensor, noisy: Tensor) -> Prediction:
        """Read the heads' output as corrections to the Wiener estimate, in units of its error."""
        logits, offset, log_scale, means = out.to(unit.dtype).split(
            [self.ladder.components] * 3 + [2]
        )
        log_weight = logits.log_softmax(0)
        offset = unit * (offset - (log_weight.exp() * offset).sum(0))
        variance = unit**2 * (2 * log_scale.clamp(-8, 3)).exp()
        mean, weak_mean = torch.addcmul(wiener, unit, means)
        return Prediction(log_weight, offset, variance, mean, weak_mean, noisy)

    def _law_of_noise(self, index: Index, p: Prediction) -> Law:
        guided = torch.lerp(p.weak_mean, p.mean, self.guidance)
        mean = self.slope * (p.noisy - guided - p.offset)
        factor = self.slope * self.ladder.temperature[index].where(self.s == 0, 1)
        return Mixture(p.log_weight, mean, factor * (p.variance + self.tau**2).sqrt())

    def _update(self, p: Prediction, u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The linear estimate of x_0 from y; its move, in prior spreads; (y - estimate) / tau."""
        log_weight, offset, variance, mean, _, noisy = (part.detach() for part in p)
        prior = (log_weight.exp() * (variance + offset**2)).sum(0)
        gap = (noisy - u / self.slope - mean) / (prior + self.tau**2)
        return mean + prior * gap, prior.sqrt() * gap, self.tau * gap
