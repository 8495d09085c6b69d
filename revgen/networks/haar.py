"""The orthonormal basis in which the ladder orders an image: luma and chroma, then Haar wavelets.

Coefficients keep the image's shape. Each level splits the top left corner, h by w, into
quadrants: the low band, ceil(h/2) by ceil(w/2), and three bands of details. An unpaired last row
or column joins the low band unchanged. There is no matrix product here, so autocast and TF32
cannot lower the precision.
"""

import math

import torch
from torch import Tensor

from revgen.core.walk import Index

R2, R3, R6 = math.sqrt(1 / 2), math.sqrt(1 / 3), math.sqrt(1 / 6)


def half(length: int) -> int:
    """The length of the low band."""
    return (length + 1) // 2


def sizes(height: int, width: int) -> list[tuple[int, int]]:
    """The corner that each level splits, finest first."""
    coarser = sizes(half(height), half(width)) if max(height, width) > 2 else []
    return [(height, width), *coarser]


def bands(height: int, width: int) -> list[Index]:
    """The rows and columns of a level's low band and then of its details, if they have entries."""
    rows, columns = ((slice(0, half(n)), slice(half(n), n))[: min(n, 2)] for n in (height, width))
    return [(row, column) for row in rows for column in columns]


def split(x: Tensor) -> Tensor:
    """One level of the transform, on the last two axes."""
    return _split_columns(_split_columns(x).mT).mT


def merge(level: Tensor) -> Tensor:
    """The inverse of `split`."""
    return _merge_columns(_merge_columns(level.mT).mT)


def smooth(low: Tensor, constant: Tensor) -> Tensor:
    """The level that has this low band, if the image is a plane around each of its entries.

    `constant` is the same level of an image of ones. It weighs the unpaired rows and columns.
    """
    x = low / constant[: low.shape[-2], : low.shape[-1]]
    for _ in range(2):
        change = torch.gradient(x, dim=-1)[0] / 4 if x.shape[-1] > 1 else 0
        x = torch.stack([x - change, x + change], -1).flatten(-2).mT
    return split(x[..., : constant.shape[0], : constant.shape[1]] * merge(constant))


def pyramid(images: Tensor) -> list[Tensor]:
    """Every level of images (..., C, H, W), finest first, each with its own low band."""
    levels = [_to_luma_chroma(images)]
    for height, width in sizes(*images.shape[-2:]):
        levels.append(split(levels[-1][..., :height, :width]))
    return levels[1:]


def transform(images: Tensor) -> Tensor:
    """The coefficients of images (..., C, H, W), in the same shape."""
    finest, *coarser = pyramid(images)
    coefficients = finest.clone(memory_format=torch.contiguous_format)
    for level in coarser:
        coefficients[..., : level.shape[-2], : level.shape[-1]] = level
    return coefficients


def inverse(coefficients: Tensor) -> Tensor:
    """The inverse of `transform`."""
    x = coefficients.clone()
    for height, width in reversed(sizes(*x.shape[-2:])):
        x[..., :height, :width] = merge(x[..., :height, :width])
    return from_luma_chroma(x)


def from_luma_chroma(x: Tensor) -> Tensor:
    """Turn luma and two chroma channels back to RGB. Grey passes unchanged."""
    if x.shape[-3] == 1:
        return x
    luma, warm, purple = x[..., 0, :, :] * R3, x[..., 1, :, :] * R2, x[..., 2, :, :] * R6
    return torch.stack([luma + warm + purple, luma - 2 * purple, luma - warm + purple], -3)


def _to_luma_chroma(x: Tensor) -> Tensor:
    if x.shape[-3] == 1:
        return x
    r, g, b = x.unbind(-3)
    return torch.stack([(r + g + b) * R3, (r - b) * R2, (r - 2 * g + b) * R6], -3)


def _split_columns(x: Tensor) -> Tensor:
    paired = x.shape[-1] // 2 * 2
    even, odd = x[..., 0:paired:2] * R2, x[..., 1:paired:2] * R2
    return torch.cat([even + odd, x[..., paired:], even - odd], -1)


def _merge_columns(x: Tensor) -> Tensor:
    pairs, middle = x.shape[-1] // 2, half(x.shape[-1])
    low, high = x[..., :pairs] * R2, x[..., middle:] * R2
    merged = torch.stack([low + high, low - high], -1).flatten(-2)
    return merged if pairs == middle else torch.cat([merged, x[..., pairs:middle]], -1)
