"""The ladder's layers. Features are channels last: (N, rows, columns, width)."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revgen.core.compiling import compilable
from revgen.networks.haar import Size

FREQUENCIES = 8
HEAD_WIDTH = 64
TINY_GRID = 4
"""On grids of so few positions, a 3 by 3 convolution would mostly see its padding."""

Layer = TypeVar("Layer", bound=nn.Module)


class Conv(nn.Conv2d):
    """A convolution of channels-last features that keeps their grid."""

    def __init__(self, inputs: int, outputs: int, side: int = 3, groups: int = 1) -> None:
        super().__init__(inputs, outputs, side, padding=side // 2, groups=groups)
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
    """A linear map between all the positions of a tiny grid."""

    def __init__(self, positions: int) -> None:
        super().__init__()
        spread = 0.5 / positions**0.5
        self.weight = nn.Parameter(torch.eye(positions) / 2 + spread * torch.randn(2 * [positions]))

    def forward(self, h: Tensor) -> Tensor:
        return self.weight.expand(len(h), -1, -1).bmm(h.flatten(1, 2)).view(h.shape)


def mixer(width: int, grid: Size) -> nn.Module:
    """A linear map that mixes each feature over its neighbours on the grid."""
    if (positions := grid[0] * grid[1]) <= TINY_GRID:
        return Everywhere(positions) if positions > 1 else nn.Identity()
    layer = Conv(width, width, groups=width)
    layer.weight.data[:, 0, 1, 1] += 0.5
    return layer


class ClassEmbedding(nn.Module):
    """A vector for each class. The null class, -1, has zeros, and new classes start out as it.

    Fine-tuning finds these layers in any network, and keeps the rows of the classes that stay.
    """

    GAIN = 8
    """At the common learning rate, the classes would take long to grow apart."""

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.weight = nn.Parameter(torch.zeros(classes, width)) if classes else None

    def forward(self, label: Tensor) -> Tensor:
        """(N,) to (N, 1, 1, width)."""
        if self.weight is None:
            return label.new_zeros(len(label), 1, 1, self.width, dtype=torch.float32)
        rows = F.pad(self.GAIN * self.weight, (0, 0, 1, 0))
        return F.embedding(label + 1, rows)[:, None, None]

    def rearrange(self, rows: Sequence[int], like: Tensor) -> None:
        """Hold these of the classes from now on, with -1 for a new one."""
        table = like.new_zeros(len(rows), self.width)
        for new, old in enumerate(rows):
            if old >= 0 and self.weight is not None:
                table[new] = self.weight.detach()[old]
        self.weight = nn.Parameter(table, requires_grad=False) if rows else None


def zeroed(layer: Layer) -> Layer:
    """The layer, made to start out silent."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def fold(h: Tensor) -> Tensor:
    """Halve the grid by moving each 2 by 2 patch into the channels."""
    if h.shape[1] % 2 or h.shape[2] % 2:
        h = F.pad(h, (0, 0, 0, h.shape[2] % 2, 0, h.shape[1] % 2))
    return h.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3).flatten(3)


def unfold(h: Tensor, grid: Size) -> Tensor:
    """The inverse of `fold`."""
    h = h.unflatten(3, (2, 2, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
    return h if h.shape[1:3] == grid else h[:, : grid[0], : grid[1]]


def noise_features(t: Tensor, tau: Tensor, to_image: Tensor) -> Tensor:
    """Fourier features (N, 1, 1, 4 FREQUENCIES) of two noise levels, or `to_image` if tau is 0."""
    frequencies = torch.arange(1, FREQUENCIES + 1, device=t.device) / 4
    angles = torch.cat([t.log() * frequencies, tau.log() * frequencies], -1)
    return torch.where(tau > 0, torch.cat([angles.sin(), angles.cos()], -1), to_image)


def normalise(h: Tensor) -> Tensor:
    """Features with a root mean square of 1 at each position."""
    # CUDA's autocast would copy them to float32, in which the kernel sums anyway.
    with torch.autocast("cuda", enabled=False) if h.is_cuda else contextlib.nullcontext():
        return F.rms_norm(h, h.shape[-1:], eps=1e-5)


def pointwise(inputs: int, outputs: int, grid: Size) -> nn.Linear | Conv:
    """A linear map at each position. On a CPU, a convolution is the faster way on large grids."""
    return nn.Linear(inputs, outputs) if grid[0] * grid[1] <= 16 else Conv(inputs, outputs, 1)


class Context(NamedTuple):
    """What every block of a pass reads.

    Attributes:
        embedding: Of the noise levels and the class, (N, 1, 1, E) or (1, 1, 1, E).
        keep: Dropout's factor on each hidden channel of each block, (N, 1, 1, channels), if any.
    """

    embedding: Tensor
    keep: Tensor | None

    def of(self, rows: slice) -> "Context":
        """That of some rows of the batch."""
        embedding = self.embedding if len(self.embedding) == 1 else self.embedding[rows]
        return Context(embedding, None if self.keep is None else self.keep[rows])


class Block(nn.Module):
    """A residual block, whose normalised input is scaled and shifted by the embedding.

    It has two 3 by 3 convolutions around a SiLU. On a tiny grid, each position instead gates a
    linear mix of all the positions.
    """

    def __init__(self, width: int, embedding: int, grid: Size) -> None:
        super().__init__()
        self.modulation = zeroed(nn.Linear(embedding, 2 * width))
        self.modulation.bias.data[:width] = 1
        gated = grid[0] * grid[1] <= TINY_GRID
        self.first = pointwise(width, width, grid) if gated else Conv(width, width)
        self.mix = mixer(width, grid) if gated else nn.Identity()
        self.gate = pointwise(width, width, grid) if gated else None
        self.second = zeroed(pointwise(width, width, grid) if gated else Conv(width, width))

    @compilable
    def forward(self, h: Tensor, embedding: Tensor, keep: Tensor | None) -> Tensor:
        scale, shift = self.modulation(embedding).chunk(2, -1)
        normed = shift.addcmul(normalise(h), scale)
        hidden = self.mix(self.first(normed))
        hidden = F.silu(hidden) if self.gate is None else hidden * self.gate(normed)
        return h + self.second(hidden if keep is None else hidden * keep.to(hidden.dtype))


class Attention(nn.Module):
    """Residual self-attention over a grid. Normalised queries and keys keep its logits bounded."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(1, width // HEAD_WIDTH)
        inner = self.heads * (width // self.heads // 8 * 8 or width)  # as fused kernels need
        self.qkv, self.out = nn.Linear(width, 3 * inner, False), zeroed(nn.Linear(inner, width))

    @compilable
    def forward(self, h: Tensor) -> Tensor:
        qkv = self.qkv(normalise(h)).flatten(1, 2).unflatten(-1, (3, self.heads, -1))
        qk, v = qkv.permute(2, 0, 3, 1, 4).split(2)  # (2 or 1, N, heads, positions, width)
        q, k = normalise(qk).to(v.dtype).unbind()
        mixed = F.scaled_dot_product_attention(q, k, v[0])
        return h + self.out(mixed.transpose(1, 2).flatten(2)).view(h.shape)


class Stack(nn.Module):
    """Blocks in a row, with attention before the last one if that is asked for.

    Attributes:
        first_channel: Where its blocks' channels begin in `Context.keep`.
    """

    def __init__(self, depth: int, width: int, embedding: int, grid: Size, attention: bool) -> None:
        super().__init__()
        self.width, self.first_channel = width, 0
        self.blocks = nn.ModuleList(Block(width, embedding, grid) for _ in range(depth))
        self.attention = Attention(width) if attention and depth and grid != (1, 1) else None

    def forward(self, h: Tensor, context: Context) -> Tensor:
        for i, block in enumerate(self.blocks):
            if self.attention is not None and i == len(self.blocks) - 1:
                h = self.attention(h)
            start, keep = self.first_channel + i * self.width, context.keep
            keep = None if keep is None else keep[..., start : start + self.width]
            h = block(h, context.embedding, keep)
        return h
