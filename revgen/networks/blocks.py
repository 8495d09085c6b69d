"""The layers that the ladder is built from. Features are (N, rows, columns, width) throughout."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revgen.core.compiling import compilable
from revgen.networks.haar import Size

FREQUENCIES = 8
HEAD_WIDTH = 64
TINY_GRID = 4
"""On grids of at most this many positions, a 3 by 3 convolution would mostly see its padding."""


class Conv(nn.Conv2d):
    """A convolution on channels-last features, padded so that the grid keeps its size."""

    def __init__(self, inputs: int, outputs: int, side: int = 3, groups: int = 1) -> None:
        super().__init__(inputs, outputs, side, padding=side // 2, groups=groups)
        self.weight.data = self.weight.data.contiguous(memory_format=torch.channels_last)

    def forward(self, h: Tensor) -> Tensor:
        if h.is_cpu and h.dtype == torch.float64 and self.groups == 1:
            return self._by_shifts(h)
        return super().forward(h.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    def _by_shifts(self, h: Tensor) -> Tensor:
        """The same, as a matrix product for each tap. torch's float64 kernel for CPUs is slow.

        With all padded positions in one list, a tap reads that list at a fixed offset.
        """
        side, bias = self.kernel_size[0], cast(Tensor, self.bias)
        padded = F.pad(h, (0, 0, *4 * [side // 2]))
        rows, width = padded.flatten(0, 2), padded.shape[2]
        count = len(rows) - (side - 1) * (width + 1)
        out = bias.repeat(len(rows), 1)
        for y, x in itertools.product(range(side), repeat=2):
            start = y * width + x
            out[:count].addmm_(rows[start : start + count], self.weight[:, :, y, x].T)
        return out.unflatten(0, padded.shape[:3])[:, : h.shape[1], : h.shape[2]].contiguous()


class PositionMixer(nn.Module):
    """A learned linear map across all the positions of a tiny grid, shared by all channels."""

    def __init__(self, positions: int) -> None:
        super().__init__()
        spread = 0.5 / positions**0.5
        self.weight = nn.Parameter(torch.eye(positions) / 2 + spread * torch.randn(2 * [positions]))

    def forward(self, h: Tensor) -> Tensor:
        return self.weight.expand(len(h), -1, -1).bmm(h.flatten(1, 2)).view(h.shape)


def position_mixer(grid: Size) -> nn.Module:
    """A `PositionMixer` for a tiny grid, or the identity if the grid has one position."""
    positions = grid[0] * grid[1]
    return PositionMixer(positions) if positions > 1 else nn.Identity()


class ClassEmbedding(nn.Module):
    """A learned vector for each class, initialised to zero. The null class, -1, stays at zero.

    Fine-tuning finds these layers in any network, and keeps the rows of the classes that remain.
    """

    GAIN = 8
    """Raises the effective learning rate, without which the classes would separate slowly."""

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.weight = nn.Parameter(torch.zeros(classes, width)) if classes else None

    def forward(self, label: Tensor) -> Tensor:
        """Map class indices (N,) to vectors (N, 1, 1, width)."""
        if self.weight is None:
            return label.new_zeros(len(label), 1, 1, self.width, dtype=torch.float32)
        rows = F.pad(self.GAIN * self.weight, (0, 0, 1, 0))
        return F.embedding(label + 1, rows)[:, None, None]

    def rearrange(self, rows: Sequence[int], like: Tensor) -> None:
        """Rebuild the table: new class i takes old row `rows[i]`, or zeros if that is -1."""
        table = like.new_zeros(len(rows), self.width)
        for new, old in enumerate(rows):
            if old >= 0 and self.weight is not None:
                table[new] = self.weight.detach()[old]
        self.weight = nn.Parameter(table, requires_grad=False) if rows else None


def zeroed[Layer: nn.Module](layer: Layer) -> Layer:
    """Initialise all of a layer's parameters to zero, and return the layer."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def fold(h: Tensor) -> Tensor:
    """Space-to-depth: halve the grid by moving each 2 by 2 patch into the channels."""
    if h.shape[1] % 2 or h.shape[2] % 2:
        h = F.pad(h, (0, 0, 0, h.shape[2] % 2, 0, h.shape[1] % 2))
    return h.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3).flatten(3)


def unfold(h: Tensor, grid: Size) -> Tensor:
    """Depth-to-space: invert `fold`, and crop the result to `grid`."""
    h = h.unflatten(3, (2, 2, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
    return h if h.shape[1:3] == grid else h[:, : grid[0], : grid[1]]


def noise_features(t: Tensor, tau: Tensor, to_image: Tensor) -> Tensor:
    """Fourier features (N, 1, 1, 4 FREQUENCIES) of log t and log tau.

    In the step down to the image tau is 0, and the learned vector `to_image` takes their place.
    """
    frequencies = torch.arange(1, FREQUENCIES + 1, device=t.device) / 4
    angles = torch.cat([t.log() * frequencies, tau.log() * frequencies], -1)
    return torch.where(tau > 0, torch.cat([angles.sin(), angles.cos()], -1), to_image)


def normalise(h: Tensor) -> Tensor:
    """RMS normalisation over the channels, without a learned gain."""
    # CUDA's autocast would make a float32 copy, though the kernel accumulates in float32 anyway.
    with torch.autocast("cuda", enabled=False) if h.is_cuda else contextlib.nullcontext():
        return F.rms_norm(h, h.shape[-1:], eps=1e-5)


def pointwise(inputs: int, outputs: int, grid: Size) -> nn.Linear | Conv:
    """A linear map at each position. On large grids a 1 by 1 convolution is faster on a CPU."""
    return nn.Linear(inputs, outputs) if grid[0] * grid[1] <= 16 else Conv(inputs, outputs, 1)


class Context(NamedTuple):
    """The conditioning that every block of a pass receives.

    Attributes:
        embedding: The embedding of the noise levels and the class, (N or 1, 1, 1, E).
        keep: The scaled dropout masks of all blocks side by side, (N, 1, 1, channels), or None.
    """

    embedding: Tensor
    keep: Tensor | None

    def of(self, rows: slice) -> "Context":
        """Select some rows of the batch."""
        embedding = self.embedding if len(self.embedding) == 1 else self.embedding[rows]
        return Context(embedding, None if self.keep is None else self.keep[rows])


class Block(nn.Module):
    """A residual block, whose normalised input is scaled and shifted by the embedding (FiLM).

    It has two 3 by 3 convolutions around a SiLU. On a tiny grid, it instead mixes all positions
    linearly and multiplies the result by a pointwise gate.
    """

    def __init__(self, width: int, embedding: int, grid: Size) -> None:
        super().__init__()
        self.modulation = zeroed(nn.Linear(embedding, 2 * width))
        self.modulation.bias.data[:width] = 1
        gated = grid[0] * grid[1] <= TINY_GRID
        self.first = pointwise(width, width, grid) if gated else Conv(width, width)
        self.mix = position_mixer(grid) if gated else nn.Identity()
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
    """Residual self-attention over a grid. Normalising the queries and keys bounds its logits."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(1, width // HEAD_WIDTH)
        # Fused attention kernels need each head's width to be a multiple of 8.
        inner = self.heads * (width // self.heads // 8 * 8 or width)
        self.qkv, self.out = nn.Linear(width, 3 * inner, False), zeroed(nn.Linear(inner, width))

    @compilable
    def forward(self, h: Tensor) -> Tensor:
        qkv = self.qkv(normalise(h)).flatten(1, 2).unflatten(-1, (3, self.heads, -1))
        qk, v = qkv.permute(2, 0, 3, 1, 4).split(2)  # (2 or 1, N, heads, positions, width)
        q, k = normalise(qk).to(v.dtype).unbind()
        mixed = F.scaled_dot_product_attention(q, k, v[0])
        return h + self.out(mixed.transpose(1, 2).flatten(2)).view(h.shape)


class Stack(nn.Module):
    """A sequence of blocks, optionally with self-attention before the last one.

    Attributes:
        first_channel: The offset of its blocks' dropout masks in `Context.keep`.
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
