"""One level of the ladder: its part of the encoder, and a rung of the decoder for each band."""

from typing import Any

import torch
from torch import Tensor, nn

from revgen.core import cuda
from revgen.core.walk import Groups
from revgen.networks import blocks, haar, heads
from revgen.networks.blocks import Context, Stack, pointwise, zeroed
from revgen.networks.interface import Inputs, NetworkSpec, Prediction
from revgen.networks.sizes import Layers, at_level

Place = tuple[slice, slice]


class Rung(nn.Module):
    """The decoder's layers for one band: a stack, a head, and the way back in for its values.

    The head has the outputs of `heads.mixture_head`. With colour it has one more, which says how
    far chroma follows the luma just drawn, so that an edge keeps its colour.
    """

    def __init__(self, spec: NetworkSpec, stack: Stack) -> None:
        super().__init__()
        channels, count = spec.shape[0], spec.components
        self.stack, self.channels, self.outputs = stack, channels, 3 + 3 * count
        self.head = zeroed(nn.Linear(stack.width, (self.outputs + (channels > 1)) * channels))
        # Components that start out alike would stay alike.
        log_scales = self.head.bias.data.view(-1, channels)[self.outputs - count : self.outputs]
        log_scales += torch.linspace(0, -2.5, count)[:, None]
        self.take = nn.Parameter(
            torch.randn(heads.FEEDBACK * channels, stack.width) / (2.5 * channels**0.5)
        )

    def read_out(self, h: Tensor, like: Tensor) -> list[Tensor]:
        """The outputs for the mixture and for chroma, each (outputs, N, C, rows, columns)."""
        out = heads.planes(self.head, h).unflatten(0, (-1, self.channels)).transpose(1, 2)
        out = out.to(like.dtype, memory_format=torch.contiguous_format).contiguous()
        return out.split([self.outputs, len(out) - self.outputs])


class WeakHead(nn.Module):
    """A correction of one band's Wiener filter, linear in the skip connection and earlier bands.

    It bypasses the decoder, and its gradient does not reach the encoder.
    """

    def __init__(self, width: int, earlier: int, channels: int) -> None:
        super().__init__()
        self.from_skip = zeroed(nn.Linear(width, channels))
        self.from_bands = nn.ParameterList(
            torch.zeros(channels, heads.FEEDBACK * channels) for _ in range(earlier)
        )

    def forward(self, skip: Tensor, earlier: list[Tensor]) -> Tensor:
        """(N, C, rows, columns), in units of the filter's error."""
        out = heads.planes(self.from_skip, skip.detach()).flatten(1)
        for weight, seen in zip(self.from_bands, earlier, strict=True):
            out = out.addmm(weight, seen)
        return out.view(-1, *skip.shape[:3]).transpose(0, 1)


class Level(nn.Module):
    """The layers on one grid. Level 0 is the finest.

    Args:
        inputs: How many features the encoder reads at each position.
    """

    ones: Tensor

    def __init__(self, spec: NetworkSpec, layers: Layers, number: int, inputs: int) -> None:
        super().__init__()
        channels, sizes = spec.shape[0], haar.sizes(*spec.shape[1:])
        self.spec, self.number, self.bands = spec, number, haar.bands(*sizes[number])
        self.grid = grid = haar.grid_of(sizes[number])
        width, positions = at_level(layers.widths, number), grid[0] * grid[1]
        ones = haar.pyramid(torch.ones(1, *spec.shape[1:]))[number][0]
        self.register_buffer("ones", ones.clone(), persistent=False)

        def stack(depths: Any, attention: int) -> Stack:
            shared = width, layers.embedding, grid, layers.depthwise
            return Stack(at_level(depths, number), *shared, attention=positions <= attention)

        self.position = nn.Parameter(torch.zeros(*grid, width))
        self.read = pointwise(inputs, width, grid)
        if number > 0:
            self.down = pointwise(4 * at_level(layers.widths, number - 1), width, grid)
        self.encoder = stack(layers.encoder, layers.attention)
        if number < len(sizes) - 1:
            self.up = pointwise(at_level(layers.widths, number + 1), 4 * width, haar.grid_of(grid))
            self.low = blocks.Conv(2 * channels, width)
        self.rungs: Any = nn.ModuleList(
            Rung(spec, stack(layers.decoder, 0 if i else layers.decoder_attention))
            for i in range(len(self.bands))
        )
        self.weak: Any = nn.ModuleList(
            WeakHead(width, i, channels) for i in range(len(self.bands)) if layers.weak_head
        )

    def encode(self, features: Tensor, finer: Tensor | None, context: Context) -> Tensor:
        """The skip connection, from this level's inputs and the finer level's skip connection."""
        h = self.read(features)
        h = h + self.position.to(h.dtype)
        return self.encoder(h if finer is None else h + self.down(blocks.fold(finer)), context)

    def enter(self, skip: Tensor, low: Tensor, std: Tensor) -> Tensor:
        """The skip connection, with the means of x_0 and xi in the low band, (2, N, C, ...)."""
        both = heads.bounded(torch.cat([low[0] / std, low[1]], 1))
        return skip + self.low(both.permute(0, 2, 3, 1).contiguous())

    def decode(
        self, inputs: Inputs, context: Context, skip: Tensor, h: Tensor, low: Tensor
    ) -> Groups[Prediction, tuple[Tensor, list[Tensor]]]:
        """Predict and observe each band. Returns the features, and each band's means of x_0 and xi."""
        noisy, std, t = inputs.pyramid[self.number], inputs.basis.std[self.number], inputs.t
        known, arithmetic = [low, *3 * [torch.zeros_like(low)]], _arithmetic(inputs)
        log_snr, smooth = 2 * (std / t).log(), heads.smooth_bands(low[0], self.ones)
        gain = log_snr.sigmoid()
        error = t * gain.sqrt()  # of the plain Wiener filter
        earlier: list[Tensor] = []
        for rung, (band, place) in zip(self.rungs, self.bands.items(), strict=True):
            h = rung.stack(h, context)
            outputs, follow = rung.read_out(h, noisy)
            head = arithmetic.mixture_head(outputs, noisy[band], smooth[band], log_snr[band], t)
            weak_mean = None
            if inputs.guided and len(self.weak):
                plain = smooth[band].lerp(noisy[band], gain[band])
                weak_mean = plain.addcmul(error[band], self.weak[len(earlier)](skip, earlier))
            y, mean = yield from self._draw(head, weak_mean, follow, place, inputs.tau)
            known[band], seen = arithmetic.feedback(
                y, mean, head.total_variance, inputs.tau, std[band]
            )
            # (FEEDBACK C, N rows columns)
            earlier.append(seen.transpose(1, 2).reshape(len(rung.take), -1).to(h.dtype))
            h = torch.addmm(h.flatten(0, 2), earlier[-1].T, rung.take).view(h.shape)
        return h, known

    def _draw(
        self, head: heads.Head, weak_mean: Tensor | None, follow: Tensor, place: Place, tau: Tensor
    ) -> Groups[Prediction, tuple[Tensor, Tensor]]:
        """Yield a band's luma and then its chroma. Returns its y and its mean on the whole grid."""
        colours = haar.colours(self.spec.shape[0])
        counts = [each.stop - each.start for each in colours]

        def split(x: Tensor | None) -> Any:
            return [None] * len(counts) if x is None else haar.crop(x, place).split(counts, -3)

        fields = head.mean, head.log_weight, head.offset, head.variance, weak_mean
        ys, means = [], []
        for i, p in enumerate(
            [Prediction(*parts) for parts in zip(*map(split, fields), strict=True)]
        ):
            if i > 0:
                variance = split(head.total_variance)[0]
                gap = (ys[0] - means[0]) / variance.addcmul(tau, tau)
                slope = split(follow[0] * head.unit)[1]
                p = p._replace(mean=p.mean.addcmul(slope, heads.bounded(variance.sqrt() * gap)))
            y = yield (..., colours[i], *place), p
            means.append(p.mean.detach())
            ys.append(y if self.spec.autoregressive else means[-1])
        return haar.pad(torch.cat(ys, 1), self.grid), haar.pad(torch.cat(means, 1), self.grid)


def _arithmetic(inputs: Inputs) -> Any:
    """`heads`, or its fused twin where that serves: in sampling on a GPU."""
    if torch.is_grad_enabled() or inputs.t.numel() > 1 or not cuda.kernels(inputs.x):
        return heads
    from revgen.networks import kernels

    return kernels
