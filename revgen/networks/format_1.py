"""The earlier ladder network, which is kept so that models saved in format 1 still work.

Do not change what it computes, nor the order of its parameters, by which checkpoints identify them.
Unlike today's ladder, it has one gated depthwise block for each band, only its encoder sees the
noise levels and the class, and a linear "weak" head takes the place of the guide.
"""

import itertools
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revgen.core.walk import Groups
from revgen.networks import blocks, haar, heads
from revgen.networks.blocks import Conv, zeroed
from revgen.networks.interface import Inputs, NetworkSpec, Pass, Prediction
from revgen.networks.sizes import at_level


class DepthwiseConv(Conv):
    """A 3 by 3 convolution of each channel by itself."""

    def __init__(self, width: int) -> None:
        super().__init__(width, width, groups=width)

    def forward(self, h: Tensor) -> Tensor:
        if h.dtype != torch.float64:
            return super().forward(h)
        # Codes are computed in float64, in which torch would convolve one channel at a time.
        out, padded = cast(Tensor, self.bias).expand_as(h).clone(), F.pad(h, (0, 0, 1, 1, 1, 1))
        for i, j in itertools.product(range(3), repeat=2):
            shifted = padded[:, i : i + h.shape[1], j : j + h.shape[2]]
            out.addcmul_(shifted, self.weight[:, 0, i, j].contiguous())
        return out


class Block(nn.Module):
    """A residual block: a depthwise convolution, multiplied by a pointwise gate."""

    def __init__(self, width: int, grid: haar.Size) -> None:
        super().__init__()
        self.value = nn.Linear(width, width, bias=False)
        is_tiny = grid[0] * grid[1] <= blocks.TINY_GRID
        self.mix = blocks.position_mixer(grid) if is_tiny else DepthwiseConv(width)
        self.gate = nn.Linear(width, width)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, h: Tensor) -> Tensor:
        normed = F.layer_norm(h, h.shape[-1:])
        return h + self.out(self.mix(self.value(normed)) * self.gate(normed))


class Rung(nn.Module):
    """The decoder's layers for one band. Chroma's head has one more output than luma's."""

    def __init__(self, spec: NetworkSpec, width: int, grid: haar.Size) -> None:
        super().__init__()
        channels, outputs = spec.shape[0], 3 * spec.components + 3
        self.block = Block(width, grid)
        self.heads: Any = nn.ModuleList(
            nn.ModuleDict({"layer": nn.Linear(width, (outputs + i) * (c.stop - c.start))})
            for i, c in enumerate(haar.colours(channels))
        )
        self.take = nn.Parameter(torch.zeros(heads.FEEDBACK_FEATURES * channels, width))


class Level(nn.Module):
    """The encoder's and the decoder's layers for one level of the Haar transform."""

    ones: Tensor

    def __init__(
        self, spec: NetworkSpec, size: haar.Size, ones: Tensor, widths: tuple[int, int, int]
    ) -> None:
        """Build the layers of a level that splits an image of this size.

        Args:
            ones: This level of the Haar transform of an image of ones.
            widths: Those of the finer level, this one and the coarser one, with 0 for no level.
        """
        super().__init__()
        (finer, width, coarser), channels = widths, spec.shape[0]
        self.size, self.grid, self.bands = size, haar.grid_of(size), haar.bands(*size)
        self.register_buffer("ones", ones, persistent=False)
        self.position = nn.Parameter(torch.zeros(*self.grid, width))
        self.read = nn.Linear(8 * channels, width, bias=False)
        self.encoder = Block(width, self.grid)
        if finer:
            self.down = nn.Linear(4 * finer, width, bias=False)
        if coarser:
            self.up = nn.Linear(coarser, 4 * width)
            self.low = Conv(2 * channels, width)
        self.rungs: Any = nn.ModuleList(Rung(spec, width, self.grid) for _ in self.bands)
        self.weak = nn.Linear(width, len(self.bands) * channels)
        self.weak_seen = nn.ParameterList(
            torch.zeros(later * channels, heads.FEEDBACK_FEATURES * channels)
            for later in range(len(self.bands) - 1, 0, -1)
        )

    def smooth(self, low: Tensor) -> Tensor:
        """Predict all four bands from the low band, assuming that the image is locally linear."""
        x = low / self.ones[0]
        for _ in range(2):
            change = torch.gradient(x, dim=-1)[0] / 4 if x.shape[-1] > 1 else 0
            x = torch.stack([x - change, x + change], -1).flatten(-2).mT
        return haar.split(x[..., : self.size[0], : self.size[1]] * haar.merge(self.ones, self.size))


class Format1Ladder(nn.Module):
    """The network of format 1. It only ever loads saved weights, so its initialisation is moot."""

    def __init__(self, spec: NetworkSpec, widths: Sequence[int]) -> None:
        super().__init__()
        sizes, channels = haar.sizes(*spec.shape[1:]), spec.shape[0]
        each = [at_level(widths, i) for i in range(len(sizes))]
        self.spec, self.widths = spec, each
        self.labels = blocks.ClassEmbedding(spec.classes, sum(each))
        self.embedding: Any = nn.Module()
        self.embedding.to_image = nn.Parameter(torch.zeros(4 * blocks.FREQUENCIES))
        self.embedding.layers = nn.Sequential(
            nn.Linear(4 * blocks.FREQUENCIES, 64),
            nn.SiLU(),
            nn.Linear(64, 64),
            nn.SiLU(),
            nn.Linear(64, sum(each)),
        )
        trios = zip([0, *each], each, [*each[1:], 0], strict=False)
        parts = zip(sizes, haar.pyramid(torch.ones(1, *spec.shape[1:])), trios, strict=True)
        self.levels: Any = nn.ModuleList(Level(spec, *part) for part in parts)
        self.saturation = nn.Linear(8 * channels, each[0], bias=False)
        self.tail = Block(each[0], haar.grid_of(sizes[0]))
        self.tail_head = zeroed(nn.Linear(each[0], 4 * channels))

    def forward(self, inputs: Inputs) -> Pass:
        skips, basis = self._run_encoder(inputs), inputs.basis
        h, low = skips[-1], inputs.x.new_zeros(2, *inputs.pyramid[-1].shape[1:])
        for i, level in reversed(list(enumerate(self.levels))):
            estimates, skip = [low, *3 * [torch.zeros_like(low)]], skips[i]
            if level is not self.levels[-1]:
                both = heads.bounded(torch.cat([low[0] / basis.std[i, 0], low[1]], 1))
                skip = skip + level.low(both.permute(0, 2, 3, 1).contiguous())
                h = skip + blocks.unfold(level.up(h), level.grid)
            h = yield from self._run_decoder(inputs, i, skip, h, estimates)
            low = haar.merge(estimates, level.size)

        def final_mean(rows: slice) -> Tensor:
            out = heads.planes(self.tail_head, self.tail(h[rows])).unflatten(0, (-1, 4))
            noise = (inputs.s if self.spec.autoregressive else inputs.t)[rows]
            error = heads.wiener_error(basis.std[0], noise)
            return basis.image(torch.stack(estimates)[:, 0, rows] + error * out.movedim(0, 2))

        return final_mean

    def _run_encoder(self, inputs: Inputs) -> list[Tensor]:
        t = inputs.t
        waves = blocks.noise_features(t, inputs.tau, self.embedding.to_image)
        biases = self.embedding.layers(waves) + self.labels(inputs.condition.label)
        finest, *coarser = biases.split(self.widths, -1)
        saturation = blocks.fold(heads.saturation(inputs.x, t).permute(0, 2, 3, 1))
        biases = [finest + self.saturation(saturation), *coarser]
        parts = zip(self.levels, inputs.pyramid, inputs.basis.std, biases, strict=True)
        skips: list[Tensor] = []
        for level, noisy, std, bias in parts:
            both = [heads.bounded(noisy * (std**2 + t**2).rsqrt()), heads.log_magnitude(noisy, t)]
            h = level.read(torch.cat(both, 2).permute(1, 3, 4, 2, 0).flatten(3))
            h = h + (level.position + bias).to(h.dtype)
            skips.append(level.encoder(h + level.down(blocks.fold(skips[-1])) if skips else h))
        return skips

    def _run_decoder(
        self, inputs: Inputs, i: int, skip: Tensor, h: Tensor, estimates: list[Tensor]
    ) -> Groups[Prediction, Tensor]:
        """Predict the bands of level i, and store each one's means of x_0 and xi in `estimates`."""
        level, noisy, std, t = self.levels[i], inputs.pyramid[i], inputs.basis.std[i], inputs.t
        channels, log_snr, smooth = (
            noisy.shape[2],
            2 * (std / t).log(),
            level.smooth(estimates[0][0]),
        )
        plain, plain_error = heads.wiener(noisy, t, log_snr, smooth)
        weak = heads.planes(level.weak, inputs.stop_gradient(skip))
        parts = itertools.zip_longest(level.bands.items(), level.rungs, level.weak_seen)
        for (band, place), rung, to_weak in parts:
            h, (of_band, weak) = rung.block(h), weak.split([channels, len(weak) - channels])
            weak_mean = plain[band] + plain_error[band] * of_band.transpose(0, 1)
            results: list[tuple[Tensor, Tensor]] = []
            for colours, head in zip(haar.colours(channels), rung.heads, strict=True):
                at = band, slice(None), colours
                out = heads.planes(head.layer, h).unflatten(0, (-1, colours.stop - colours.start))
                out = out.transpose(1, 2).to(noisy)
                correction, *others = out[3 * self.spec.components :].unbind()
                if results:
                    correction = correction.addcmul(others.pop(), results[0][1][1])
                outputs = correction, *others
                mean, unit = heads.corrected_wiener(noisy[at], t, log_snr[at], smooth[at], outputs)
                mixture = heads.mixture(out[: 3 * self.spec.components], unit)
                fields = (haar.crop(x, place) for x in (mean, *mixture, weak_mean[:, colours]))

                y = yield (..., colours, *place), Prediction(*fields)

                mean = haar.crop(inputs.stop_gradient(mean), place)
                variance = inputs.stop_gradient(heads.total_variance(*mixture))
                y = y if self.spec.autoregressive else mean
                found = heads.feedback(y, mean, haar.crop(variance, place), inputs.tau, std[at])
                results.append((haar.pad(found[0], level.grid), haar.pad(found[1], level.grid)))
            estimates[band], seen = (torch.cat(part, 2) for part in zip(*results, strict=True))
            seen = seen.transpose(1, 2).reshape(heads.FEEDBACK_FEATURES * channels, -1)
            h = torch.addmm(h.flatten(0, 2), seen.T, rung.take).view(h.shape)
            if to_weak is not None:
                weak = weak + (to_weak @ seen).view_as(weak)
        return h
