"""The layers of the ladder network. Features are channels last: (N, rows, columns, width)."""

import itertools
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revgen.core.walk import Index
from revgen.networks import haar

EMBEDDING = 64
FREQUENCIES = 8
REACH = 4
SEEN = 3
"""How many features describe each value that the decoder takes in."""


class Conv(nn.Conv2d):
    """A 3 by 3 convolution of channels-last features."""

    def __init__(self, inputs: int, outputs: int, groups: int = 1) -> None:
        super().__init__(inputs, outputs, 3, padding=1, groups=groups)
        self.weight.data = self.weight.data.contiguous(memory_format=torch.channels_last)

    def forward(self, h: Tensor) -> Tensor:
        if h.dtype != torch.float64 or self.groups == 1:
            return super().forward(h.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        # Codes are made in float64, in which torch would convolve one channel at a time.
        out, padded = cast(Tensor, self.bias).expand_as(h).clone(), F.pad(h, (0, 0, 1, 1, 1, 1))
        for i, j in itertools.product(range(3), repeat=2):
            shifted = padded[:, i : i + h.shape[1], j : j + h.shape[2]]
            out.addcmul_(shifted, self.weight[:, 0, i, j].contiguous())
        return out


class Everywhere(nn.Module):
    """A linear map between all the positions of a tiny grid, where a convolution is slow."""

    def __init__(self, positions: int) -> None:
        super().__init__()
        spread = 0.5 / positions**0.5
        self.weight = nn.Parameter(torch.eye(positions) / 2 + spread * torch.randn(2 * [positions]))

    def forward(self, h: Tensor) -> Tensor:
        return (self.weight @ h.flatten(1, 2)).view(h.shape)


def mixer(width: int, grid: tuple[int, int]) -> nn.Module:
    """A linear map that mixes each feature over its neighbours on the grid."""
    if (positions := grid[0] * grid[1]) <= 4:
        return Everywhere(positions) if positions > 1 else nn.Identity()
    layer = Conv(width, width, groups=width)
    layer.weight.data[:, 0, 1, 1] += 0.5
    return layer


def zero_linear(inputs: int, outputs: int) -> nn.Linear:
    """A linear layer that starts out silent."""
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def fold(h: Tensor) -> Tensor:
    """Halve the grid by moving each 2 by 2 patch into the channels."""
    if h.shape[1] % 2 or h.shape[2] % 2:
        h = F.pad(h, (0, 0, 0, h.shape[2] % 2, 0, h.shape[1] % 2))
    return h.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3).flatten(3)


def unfold(h: Tensor, grid: tuple[int, int]) -> Tensor:
    """The inverse of `fold`."""
    h = h.unflatten(3, (2, 2, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
    return h if h.shape[1:3] == grid else h[:, : grid[0], : grid[1]]


def planes(layer: nn.Linear, h: Tensor) -> Tensor:
    """A layer's outputs as whole planes, (outputs, N, rows, columns), with no copy to turn them."""
    return torch.addmm(layer.bias[:, None], layer.weight, h.flatten(0, 2).T).view(-1, *h.shape[:3])


def stack_bands(level: Tensor) -> Tensor:
    """A level (N, C, h, w) as features, with its four bands side by side in the channels."""
    level = F.pad(level, (0, level.shape[3] % 2, 0, level.shape[2] % 2))
    return level.unflatten(3, (2, -1)).unflatten(2, (2, -1)).permute(0, 3, 5, 1, 2, 4).flatten(3)


def unstack_bands(out: Tensor, size: tuple[int, int]) -> Tensor:
    """4 C planes as a level (N, C, h, w), in the order of `stack_bands`."""
    level = out.unflatten(0, (-1, 2, 2)).permute(3, 0, 1, 4, 2, 5).flatten(4).flatten(2, 3)
    return level[..., : size[0], : size[1]]


def bounded(features: Tensor) -> Tensor:
    """Inputs within REACH. Without this, one rare draw can widen the next, and so on for ever."""
    return features.clamp(-REACH, REACH)


def loudness(x: Tensor, noise: Tensor) -> Tensor:
    """The log of x's size against the noise, by which flat regions differ from faint texture."""
    return (x / noise).square().log1p() / 2


def saturation(x: Tensor, t: Tensor) -> Tensor:
    """Features of noisy pixels (N, C, H, W) that may be black or white: their noise, and which.

    Many pixels of real images are, and in faint noise no linear layer could tell them.
    """
    black, white = (x + 1) / t, (x - 1) / t
    dark, light = ((z.square().clamp(max=400) / -12).exp() / (1 + 4 * t**2) for z in (black, white))
    both = torch.cat([black * dark + white * light, light - dark], 1)
    return fold(both.permute(0, 2, 3, 1))


class Embedding(nn.Module):
    """Features of a step's noise levels. The step down to the image has its own."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.to_image = nn.Parameter(torch.randn(4 * FREQUENCIES))
        self.layers = nn.Sequential(
            nn.Linear(4 * FREQUENCIES, EMBEDDING),
            nn.SiLU(),
            nn.Linear(EMBEDDING, EMBEDDING),
            nn.SiLU(),
            zero_linear(EMBEDDING, outputs),
        )

    def forward(self, t: Tensor, tau: Tensor) -> Tensor:
        """Shapes (N, 1, 1, 1) to (N, 1, 1, outputs)."""
        frequencies = torch.arange(1, FREQUENCIES + 1, device=t.device) / 4
        angles = torch.cat([t.log() * frequencies, tau.log() * frequencies], -1)
        waves = torch.cat([angles.sin(), angles.cos()], -1)
        return self.layers(torch.where(tau > 0, waves, self.to_image))


class Block(nn.Module):
    """A residual block in which each position gates what its neighbours say."""

    def __init__(self, width: int, grid: tuple[int, int]) -> None:
        super().__init__()
        self.value = nn.Linear(width, width, bias=False)
        self.mix = mixer(width, grid)
        self.gate = nn.Linear(width, width)
        self.out = nn.Linear(width, width, bias=False)
        nn.init.zeros_(self.out.weight)

    def forward(self, h: Tensor) -> Tensor:
        normed = F.layer_norm(h, h.shape[-1:])
        hidden = self.mix(self.value(normed)) * self.gate(normed)
        return torch.addmm(h.flatten(0, 2), hidden.flatten(0, 2), self.out.weight.T).view(h.shape)


class Head(nn.Module):
    """The outputs for one group: a band's luma, or its two chroma channels.

    Each entry has K logits, K offsets and K log scales, and the three outputs that
    `corrected_wiener` takes. Chroma has one more: how far it follows the luma just drawn.
    """

    def __init__(self, index: tuple[slice, ...], width: int, components: int) -> None:
        super().__init__()
        self.index: Index = (..., *index)
        self.colours, is_chroma = index[0], index[0].start > 0
        self.channels, self.rows, self.columns = (axis.stop - axis.start for axis in index)
        self.layer = zero_linear(width, (3 * components + 3 + is_chroma) * self.channels)
        # Components that start out alike would stay alike.
        log_scales = self.layer.bias.data.view(-1, self.channels)[2 * components : 3 * components]
        log_scales += torch.linspace(0, -2.5, components)[:, None]

    def forward(self, h: Tensor) -> Tensor:
        """(outputs, N, channels, rows, columns)."""
        return self.crop(planes(self.layer, h).unflatten(0, (-1, self.channels)))

    def crop(self, out: Tensor) -> Tensor:
        """Planes (..., channels, N, *grid) in the group's shape, (..., N, channels, *band)."""
        return out.transpose(-4, -3)[..., : self.rows, : self.columns]


class Rung(nn.Module):
    """The decoder's layers for one band: a block, its heads, and the way back in for its values."""

    def __init__(
        self, channels: int, band: Index, width: int, grid: tuple[int, int], components: int
    ) -> None:
        super().__init__()
        self.block = Block(width, grid)
        colours = [slice(0, 1), slice(1, 3)] if channels == 3 else [slice(0, 1)]
        heads = (Head((colour, *band), width, components) for colour in colours)
        self.heads = cast(list[Head], nn.ModuleList(heads))
        self.take = nn.Parameter(torch.randn(SEEN * channels, width) / (2.5 * channels**0.5))

    def forward(self, h: Tensor, seen: Tensor) -> Tensor:
        """Take in planes (SEEN C, N, *grid) that describe the band's values."""
        return torch.addmm(h.flatten(0, 2), seen.flatten(1).T, self.take).view(h.shape)


class Level(nn.Module):
    """The encoder's and the decoder's layers for one level of the Haar transform.

    Attributes:
        std: The spread of the data in each of the level's bands, entry by entry, (C, h, w).
        constant: This level of an image of ones, (h, w).
        weak, weak_seen: The weak head, which is linear in the encoder's features and in the
            values of each earlier band.
    """

    std: Tensor
    constant: Tensor

    def __init__(
        self,
        channels: int,
        constant: Tensor,
        widths: tuple[int | None, int, int | None],
        components: int,
    ) -> None:
        """`widths` are those of the finer level, this level and the coarser level."""
        super().__init__()
        finer, width, coarser = widths
        size = self.size = constant.shape[0], constant.shape[1]
        self.grid = haar.half(size[0]), haar.half(size[1])
        self.register_buffer("constant", constant, persistent=False)
        self.register_buffer("std", torch.ones(channels, *size))
        self.position = nn.Parameter(torch.zeros(*self.grid, width))
        self.read = nn.Linear(8 * channels, width, bias=False)
        self.encoder = Block(width, self.grid)
        if finer:
            self.down = nn.Linear(4 * finer, width, bias=False)
        if coarser:
            self.up = nn.Linear(coarser, 4 * width)
            self.low = Conv(2 * channels, width)
        bands = haar.bands(*size)[1 if coarser else 0 :]
        rungs = (Rung(channels, band, width, self.grid, components) for band in bands)
        self.rungs = cast(list[Rung], nn.ModuleList(rungs))
        self.weak = zero_linear(width, len(bands) * channels)
        self.weak_seen = nn.ParameterList(
            torch.zeros(later * channels, SEEN * channels) for later in range(len(bands) - 1, 0, -1)
        )

    def features(self, noisy: Tensor, t: Tensor, bias: Tensor, finer: Tensor | None) -> Tensor:
        """The encoder's features, from this level of the noisy image and the finer features."""
        both = torch.cat([bounded(noisy * (self.std**2 + t**2).rsqrt()), loudness(noisy, t)], 1)
        h = self.read(stack_bands(both))
        h = h + (self.position + bias).to(h.dtype)
        return self.encoder(h if finer is None else h + self.down(fold(finer)))

    def read_low(self, estimate: Tensor, xi: Tensor) -> Tensor:
        """Features of what the coarser levels have drawn."""
        both = bounded(torch.cat([estimate / self.std[:, :1, :1], xi], 1))
        return self.low(both.permute(0, 2, 3, 1).contiguous())
