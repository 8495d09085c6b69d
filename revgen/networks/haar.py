"""The orthonormal basis in which an image is drawn: luma and chroma, then Haar wavelets.

Each level splits an image of h by w into four bands of ceil(h/2) by ceil(w/2): the low band, which
the next level splits again, and three bands of details. An unpaired last row or column joins the
low band unchanged, and its details are zero. A level holds its bands on a new first axis.

`transform` lays all coefficients out in the image's own shape, with each level's bands as the
quadrants of the top left corner. There is no matrix product here, so autocast and TF32 cannot
lower the precision.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

R2, R3, R6 = math.sqrt(1 / 2), math.sqrt(1 / 3), math.sqrt(1 / 6)

Size = tuple[int, int]
Place = tuple[slice, slice]


def half(length: int) -> int:
    """The length of the low band."""
    return (length + 1) // 2


def grid_of(size: Sequence[int]) -> Size:
    """The size of each band of an image of this size."""
    return half(size[0]), half(size[1])


def sizes(height: int, width: int) -> list[Size]:
    """The size of the image that each level splits, finest first."""
    coarser = sizes(half(height), half(width)) if max(height, width) > 2 else []
    return [(height, width), *coarser]


def bands(height: int, width: int) -> dict[int, Place]:
    """The rows and columns in `transform`'s layout of each band that a level of this size adds.

    Those are its details, unless they are empty, and on the coarsest level also the low band, 0.
    """
    rows, columns = ((slice(0, half(n)), slice(half(n), n))[: min(n, 2)] for n in (height, width))
    places = {2 * i + j: (r, c) for i, r in enumerate(rows) for j, c in enumerate(columns)}
    return {band: place for band, place in places.items() if band or max(height, width) <= 2}


def colours(channels: int) -> list[slice]:
    """The channels that are drawn together: luma, and then chroma."""
    return [slice(0, 1), slice(1, channels)][:channels]


def groups(shape: Sequence[int]) -> list[tuple[int, int, slice, Place]]:
    """The level, band, channels and place of each group of an image (C, H, W), coarsest first."""
    return [
        (level, band, channels, place)
        for level, size in reversed(list(enumerate(sizes(*shape[1:]))))
        for band, place in bands(*size).items()
        for channels in colours(shape[0])
    ]


def crop(band: Tensor, place: Place) -> Tensor:
    """A band without the details of an unpaired row or column, in the size of its `place`."""
    rows, columns = (axis.stop - axis.start for axis in place)
    return band if band.shape[-2:] == (rows, columns) else band[..., :rows, :columns]


def pad(band: Tensor, grid: Sequence[int]) -> Tensor:
    """The inverse of `crop`."""
    rows, columns = grid[0] - band.shape[-2], grid[1] - band.shape[-1]
    return F.pad(band, (0, columns, 0, rows)) if rows or columns else band


def split(x: Tensor) -> Tensor:
    """One level of the transform: (..., h, w) to (4, ..., ceil(h/2), ceil(w/2))."""
    top, bottom = _pairs(x, -2)
    left, right = _pairs(torch.stack([top + bottom, top - bottom]), -1)
    return torch.stack([left + right, left - right], 1).flatten(0, 1) / 2


def merge(level: Tensor | Sequence[Tensor], size: Size) -> Tensor:
    """The inverse of `split`, for an image of this size."""
    level = level if isinstance(level, Tensor) else torch.stack(list(level))
    low, high = (level / 2).unflatten(0, (2, 2)).unbind(1)
    low, high = _interleave(low, high, -1, size[1]).unbind()
    return _interleave(low, high, -2, size[0])


def pyramid(images: Tensor) -> list[Tensor]:
    """Every level of images (..., C, H, W), finest first."""
    levels, low = [], _to_luma_chroma(images)
    for _ in sizes(*images.shape[-2:]):
        levels.append(split(low))
        low = levels[-1][0]
    return levels


def lay_out(levels: Sequence[Tensor], size: Sequence[int]) -> Tensor:
    """The levels of images of this size as one tensor (..., C, H, W)."""
    coefficients = levels[0].new_empty(*levels[0].shape[1:-2], *size)
    for level, level_size in zip(levels, sizes(*size), strict=True):
        for band, place in bands(*level_size).items():
            coefficients[..., place[0], place[1]] = crop(level[band], place)
    return coefficients


def transform(images: Tensor) -> Tensor:
    """The coefficients of images (..., C, H, W), in the same shape."""
    return lay_out(pyramid(images), images.shape[-2:])


def inverse(coefficients: Tensor) -> Tensor:
    """The inverse of `transform`."""
    low = coefficients[..., :1, :1]
    for h, w in reversed(sizes(*coefficients.shape[-2:])):
        rows, columns = grid = low.shape[-2:]
        details = (
            coefficients[..., :rows, columns:w],
            coefficients[..., rows:h, :columns],
            coefficients[..., rows:h, columns:w],
        )
        low = merge([low, *(pad(band, grid) for band in details)], (h, w))
    return from_luma_chroma(low)


def from_luma_chroma(x: Tensor) -> Tensor:
    """Turn luma and two chroma channels back to RGB. Other channels pass unchanged."""
    if x.shape[-3] != 3:
        return x
    luma, warm, purple = x[..., 0, :, :] * R3, x[..., 1, :, :] * R2, x[..., 2, :, :] * R6
    return torch.stack([luma + warm + purple, luma - 2 * purple, luma - warm + purple], -3)


def _to_luma_chroma(x: Tensor) -> Tensor:
    if x.shape[-3] != 3:
        return x
    r, g, b = x.unbind(-3)
    return torch.stack([(r + g + b) * R3, (r - b) * R2, (r - 2 * g + b) * R6], -3)


def _pairs(x: Tensor, axis: int) -> tuple[Tensor, ...]:
    """The even and the odd entries. An unpaired one is shared by two, which keeps its norm."""
    if (length := x.shape[axis]) % 2:
        last = x.narrow(axis, length - 1, 1) * R2
        x = torch.cat([x.narrow(axis, 0, length - 1), last, last], axis)
    return x.unflatten(axis, (-1, 2)).unbind(axis)


def _interleave(low: Tensor, high: Tensor, axis: int, length: int) -> Tensor:
    x = torch.stack([low + high, low - high], axis).flatten(axis - 1, axis)
    if length % 2:
        x = torch.cat([x.narrow(axis, 0, length - 1), low.narrow(axis, -1, 1) / R2], axis)
    return x
