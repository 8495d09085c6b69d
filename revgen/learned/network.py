"""The layers of the ladder network. Features are channels last: (N, rows, columns, width)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revgen.core.walk import Index
from revgen.errors import RevgenError, check_integer
from revgen.learned import haar

EMBEDDING = 64
FREQUENCIES = 8
WEAK_FEATURES = 12


def check_architecture(widths: Sequence[int], components: int) -> None:
    """Refuse a network that cannot be built."""
    if not isinstance(widths, list | tuple) or not widths:
        raise RevgenError(f"widths={widths!r} is not possible. Give a list such as [32,64].")
    for width in widths:
        check_integer("widths", width, 4, 2048)
    check_integer("components", components, 1, 32)


class Conv(nn.Conv2d):
    """A convolution of channels-last features."""

    def forward(self, h: Tensor) -> Tensor:
        return super().forward(h.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def mixer(inputs: int, outputs: int, grid: tuple[int, int]) -> nn.Module:
    """A linear map of each position and its neighbours on the grid, as far as it has any."""
    if grid == (1, 1):
        return nn.Linear(inputs, outputs)
    rows, columns = (3 if length > 1 else 1 for length in grid)
    layer = Conv(inputs, outputs, (rows, columns), padding=(rows // 2, columns // 2))
    layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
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


def stack_bands(level: Tensor) -> Tensor:
    """A Haar level (N, C, h, w) as features, with its four bands side by side in the channels."""
    level = F.pad(level, (0, level.shape[3] % 2, 0, level.shape[2] % 2))
    return level.unflatten(3, (2, -1)).unflatten(2, (2, -1)).permute(0, 3, 5, 1, 2, 4).flatten(3)


def unstack_bands(h: Tensor, size: tuple[int, int]) -> Tensor:
    """The inverse of `stack_bands`."""
    level = h.unflatten(3, (-1, 2, 2)).permute(0, 3, 4, 1, 5, 2).flatten(4).flatten(2, 3)
    return level[..., : size[0], : size[1]]


class Embedding(nn.Module):
    """Features of a step's noise levels. The step down to the image has its own."""

    def __init__(self) -> None:
        super().__init__()
        self.to_image = nn.Parameter(torch.randn(4 * FREQUENCIES))
        self.layers = nn.Sequential(
            nn.Linear(4 * FREQUENCIES, EMBEDDING),
            nn.SiLU(),
            nn.Linear(EMBEDDING, EMBEDDING),
            nn.SiLU(),
        )

    def forward(self, t: Tensor, tau: Tensor) -> Tensor:
        """Shapes (N, 1, 1, 1) to (N, 1, 1, EMBEDDING)."""
        frequencies = torch.arange(1, FREQUENCIES + 1, device=t.device) / 4
        angles = torch.cat([t.log() * frequencies, tau.log() * frequencies], -1)
        waves = torch.cat([angles.sin(), angles.cos()], -1)
        return self.layers(torch.where(tau > 0, waves, self.to_image))


class Block(nn.Module):
    """A residual block whose hidden units the embedding scales."""

    def __init__(self, width: int, grid: tuple[int, int]) -> None:
        super().__init__()
        self.mix = mixer(width, width, grid)
        self.gain = zero_linear(EMBEDDING, width)
        self.out = zero_linear(width, width)

    def forward(self, h: Tensor, embedding: Tensor) -> Tensor:
        hidden = self.mix(F.layer_norm(h, h.shape[-1:])) * (1 + self.gain(embedding))
        return h + self.out(F.silu(hidden))


class Rung(nn.Module):
    """The decoder's layers for one group: a band's luma, or its two chroma channels."""

    def __init__(
        self,
        index: tuple[slice, ...],
        width: int,
        grid: tuple[int, int],
        components: int,
        side: int,
    ) -> None:
        """`side` is the number of features that the weak head reads."""
        super().__init__()
        self.index: Index = (..., *index)
        self.channels, self.rows, self.columns = (axis.stop - axis.start for axis in index)
        is_chroma = index[0].start > 0  # The luma's block has just looked at the neighbours.
        self.block = Block(width, (1, 1) if is_chroma else grid)
        self.head = zero_linear(width, (3 * components + 1) * self.channels)
        self.weak = zero_linear(side, self.channels)
        self.take = nn.Linear(2 * self.channels, width, bias=False)
        # Components that start out alike would stay alike.
        log_scales = self.head.bias.data.view(-1, self.channels)[2 * components : -1]
        log_scales += torch.linspace(0, -2.5, components)[:, None]

    def emit(self, h: Tensor, side: Tensor) -> Tensor:
        """K logits, K offsets, K log scales, the mean and the weak mean: (3K + 2, N, *group)."""
        out = torch.cat([self.head(h), self.weak(side)], -1)[:, : self.rows, : self.columns]
        return out.unflatten(3, (-1, self.channels)).permute(3, 0, 4, 1, 2).contiguous()

    def as_features(self, seen: Tensor, grid: tuple[int, int]) -> Tensor:
        """Two summaries of the group's values, (2, N, *group), laid on the level's grid."""
        seen = F.pad(seen, (0, grid[1] - self.columns, 0, grid[0] - self.rows))
        return seen.permute(1, 3, 4, 0, 2).flatten(3).contiguous()


class Level(nn.Module):
    """The encoder's and the decoder's layers for one level of the Haar transform.

    Attributes:
        std: The spread of the data in each of the level's bands, entry by entry, (C, h, w).
    """

    std: Tensor

    def __init__(
        self,
        channels: int,
        size: tuple[int, int],
        widths: tuple[int | None, int, int | None],
        components: int,
    ) -> None:
        """`widths` are those of the finer level, this level and the coarser level."""
        super().__init__()
        finer, width, coarser = widths
        self.size, self.grid = size, (haar.half(size[0]), haar.half(size[1]))
        self.register_buffer("std", torch.ones(channels, *size))
        self.position = nn.Parameter(torch.zeros(*self.grid, width))
        self.read = mixer(4 * channels, width, self.grid)
        self.encoder = Block(width, self.grid)
        if finer:
            self.down = nn.Linear(4 * finer, width)
        if coarser:
            self.up = nn.Linear(coarser, 4 * width)
            self.read_low = mixer(2 * channels, width, self.grid)
        colours = [slice(0, 1), slice(1, 3)] if channels == 3 else [slice(0, 1)]
        self.aside = nn.Linear(width, WEAK_FEATURES, bias=False)
        self.rungs, side = nn.ModuleList(), WEAK_FEATURES
        for band in haar.bands(*size)[1 if coarser else 0 :]:
            for colour in colours:
                self.rungs.append(rung := Rung((colour, *band), width, self.grid, components, side))
                side += 2 * rung.channels
