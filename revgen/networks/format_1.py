"""The ladder of format 1, which models saved in that format still compute with.

It is frozen: what it computes must not change, nor the order of its parameters, by which
checkpoints name them. It has one gated block for each band, and noise levels and class enter only
the encoder.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revgen.core.walk import Groups
from revgen.networks import blocks, haar, heads
from revgen.networks.blocks import Conv, zeroed
from revgen.networks.interface import Inputs, NetworkSpec, Pass, Prediction
from revgen.networks.sizes import at_level


class Block(nn.Module):
    """A residual block in which each position gates what its neighbours say."""

    def __init__(self, width: int, grid: haar.Size) -> None:
        super().__init__()
        self.value = nn.Linear(width, width, bias=False)
        self.mix = blocks.mixer(width, grid)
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
        self.take = nn.Parameter(torch.zeros(heads.FEEDBACK * channels, width))


class Level(nn.Module):
    """The encoder's and the decoder's layers for one level of the Haar transform."""

    ones: Tensor

    def __init__(
        self, spec: NetworkSpec, size: haar.Size, ones: Tensor, widths: tuple[int, int, int]
    ) -> None:
        """`ones` is this level of an image of ones. `widths` are finer, own and coarser, or 0."""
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
            torch.zeros(later * channels, heads.FEEDBACK * channels)
            for later in range(len(self.bands) - 1, 0, -1)
        )

    def smooth(self, low: Tensor) -> Tensor:
        """The level that has this low band, if the image is a plane around each of its entries."""
        x = low / self.ones[0]
        for _ in range(2):
            change = torch.gradient(x, dim=-1)[0] / 4 if x.shape[-1] > 1 else 0
            x = torch.stack([x - change, x + change], -1).flatten(-2).mT
        return haar.split(x[..., : self.size[0], : self.size[1]] * haar.merge(self.ones, self.size))


class Format1Ladder(nn.Module):
    """It is built only to load weights, so its first ones do not matter."""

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
        skips, basis = self._encode(inputs), inputs.basis
        h, low = skips[-1], inputs.x.new_zeros(2, *inputs.pyramid[-1].shape[1:])
        for i, level in reversed(list(enumerate(self.levels))):
            known, skip = [low, *3 * [torch.zeros_like(low)]], skips[i]
            if level is not self.levels[-1]:
                both = heads.bounded(torch.cat([low[0] / basis.std[i, 0], low[1]], 1))
                skip = skip + level.low(both.permute(0, 2, 3, 1).contiguous())
                h = skip + blocks.unfold(level.up(h), level.grid)
            h = yield from self._decode(inputs, i, skip, h, known)
            low = haar.merge(known, level.size)

        def finish(rows: slice) -> Tensor:
            out = heads.planes(self.tail_head, self.tail(h[rows])).unflatten(0, (-1, 4))
            noise = (inputs.s if self.spec.autoregressive else inputs.t)[rows]
            error = heads.wiener_error(basis.std[0], noise)
            return basis.image(torch.stack(known)[:, 0, rows] + error * out.movedim(0, 2))

        return finish

    def _encode(self, inputs: Inputs) -> list[Tensor]:
        t = inputs.t
        waves = blocks.noise_features(t, inputs.tau, self.embedding.to_image)
        biases = self.embedding.layers(waves) + self.labels(inputs.condition.label)
        finest, *coarser = biases.split(self.widths, -1)
        saturation = blocks.fold(heads.saturation(inputs.x, t).permute(0, 2, 3, 1))
        biases = [finest + self.saturation(saturation), *coarser]
        parts = zip(self.levels, inputs.pyramid, inputs.basis.std, biases, strict=True)
        skips: list[Tensor] = []
        for level, noisy, std, bias in parts:
            both = [heads.bounded(noisy * (std**2 + t**2).rsqrt()), heads.loudness(noisy, t)]
            h = level.read(torch.cat(both, 2).permute(1, 3, 4, 2, 0).flatten(3))
            h = h + (level.position + bias).to(h.dtype)
            skips.append(level.encoder(h + level.down(blocks.fold(skips[-1])) if skips else h))
        return skips

    def _decode(
        self, inputs: Inputs, i: int, skip: Tensor, h: Tensor, known: list[Tensor]
    ) -> Groups[Prediction, Tensor]:
        """The bands of level i. It fills in `known`, the means of x_0 and xi in each band."""
        level, noisy, std, t = self.levels[i], inputs.pyramid[i], inputs.basis.std[i], inputs.t
        channels, log_snr, smooth = noisy.shape[2], 2 * (std / t).log(), level.smooth(known[0][0])
        plain, plain_error = heads.wiener(noisy, t, log_snr, smooth)
        weak = heads.planes(level.weak, inputs.stop_gradient(skip))
        parts = itertools.zip_longest(level.bands.items(), level.rungs, level.weak_seen)
        for (band, place), rung, to_weak in parts:
            h, (own, weak) = rung.block(h), weak.split([channels, len(weak) - channels])
            weak_mean = plain[band] + plain_error[band] * own.transpose(0, 1)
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
            known[band], seen = (torch.cat(part, 2) for part in zip(*results, strict=True))
            seen = seen.transpose(1, 2).reshape(heads.FEEDBACK * channels, -1)
            h = torch.addmm(h.flatten(0, 2), seen.T, rung.take).view(h.shape)
            if to_weak is not None:
                weak = weak + (to_weak @ seen).view_as(weak)
        return h
