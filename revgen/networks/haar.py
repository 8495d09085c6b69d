"""The orthonormal basis in which images are generated: luma and chroma, then Haar wavelets.

Each level splits an image of h by w into four bands of ceil(h/2) by ceil(w/2), which it holds on a
new first axis. Band 0 is the low band, which the next level splits again. Bands 1 to 3 are the
details: left less right, top less bottom, and diagonal. Level 0 is the finest. An unpaired last row
or column joins the low band unchanged, and its details are zero.

A group is the luma, or the chroma, of one band. Networks predict one group at a time.

`transform` lays all coefficients out in the image's shape, with each level's bands as the quadrants
of the top left corner. There is no matrix product here, so autocast and TF32 cannot lower the
precision.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

R2, R3, R6 = math.sqrt(1 / 2), math.sqrt(1 / 3), math.sqrt(1 / 6)

Size = tuple[int, int]
Place = tuple[slice, slice]
"""The rows and the columns that a band occupies in `transform`'s layout."""


def half(length: int) -> int:
    """The length of the low band of an axis of this length."""
    return (length + 1) // 2


def grid_of(size: Sequence[int]) -> Size:
    """The size of each band of an image of this size."""
    return half(size[0]), half(size[1])


def sizes(height: int, width: int) -> list[Size]:
    """The size of the image that each level splits, finest first."""
    coarser = sizes(half(height), half(width)) if max(height, width) > 2 else []
    return [(height, width), *coarser]


def bands(height: int, width: int) -> dict[int, Place]:
    """Map each band that a level of this size stores to its place in `transform`'s layout.

    A level stores its non-empty bands of details. The coarsest also stores the low band, 0.
    """
    rows, columns = ((slice(0, half(n)), slice(half(n), n))[: min(n, 2)] for n in (height, width))
    places = {2 * i + j: (r, c) for i, r in enumerate(rows) for j, c in enumerate(columns)}
    return {band: place for band, place in places.items() if band or max(height, width) <= 2}


def colours(channels: int) -> list[slice]:
    """The channels of each group of a band: luma, and then all the others, if there are any."""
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
    """Crop a band to the size of its `place`, dropping the zeros of an unpaired row or column."""
    rows, columns = (axis.stop - axis.start for axis in place)
    return band if band.shape[-2:] == (rows, columns) else band[..., :rows, :columns]


def pad(band: Tensor, grid: Sequence[int]) -> Tensor:
    """Invert `crop`, by padding a band with zeros to the size `grid`."""
    rows, columns = grid[0] - band.shape[-2], grid[1] - band.shape[-1]
    return F.pad(band, (0, columns, 0, rows)) if rows or columns else band


def split(x: Tensor) -> Tensor:
    """One level of the transform: (..., h, w) to (4, ..., ceil(h/2), ceil(w/2))."""
    top, bottom = _pairs(x, -2)
    left, right = _pairs(torch.stack([top + bottom, top - bottom]), -1)
    return torch.stack([left + right, left - right], 1).flatten(0, 1) / 2


def merge(level: Tensor | Sequence[Tensor], size: Size) -> Tensor:
    """Invert `split`, for an image of this size."""
    level = level if isinstance(level, Tensor) else torch.stack(list(level))
    low, high = (level / 2).unflatten(0, (2, 2)).unbind(1)
    low, high = _interleave(low, high, -1, size[1]).unbind()
    return _interleave(low, high, -2, size[0])


def pyramid(images: Tensor) -> list[Tensor]:
    """Every level of the transform of images (..., C, H, W), finest first."""
    levels, low = [], _to_luma_chroma(images)
    for _ in sizes(*images.shape[-2:]):
        levels.append(split(low))
        low = levels[-1][0]
    return levels


def lay_out(levels: Sequence[Tensor], size: Sequence[int]) -> Tensor:
    """Pack the levels of images of this size into one tensor (..., C, H, W)."""
    coefficients = levels[0].new_empty(*levels[0].shape[1:-2], *size)
    for level, level_size in zip(levels, sizes(*size), strict=True):
        for band, place in bands(*level_size).items():
            coefficients[..., place[0], place[1]] = crop(level[band], place)
    return coefficients


def transform(images: Tensor) -> Tensor:
    """The Haar coefficients of images (..., C, H, W), in the same shape."""
    return lay_out(pyramid(images), images.shape[-2:])


def inverse(coefficients: Tensor) -> Tensor:
    """Invert `transform`."""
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
    """Convert luma and two chroma channels to RGB. Other channel counts pass unchanged."""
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
    """Split an axis into even and odd entries. An unpaired one goes to both, divided by sqrt(2)."""
    if (length := x.shape[axis]) % 2:
        last = x.narrow(axis, length - 1, 1) * R2
        x = torch.cat([x.narrow(axis, 0, length - 1), last, last], axis)
    return x.unflatten(axis, (-1, 2)).unbind(axis)


def _interleave(low: Tensor, high: Tensor, axis: int, length: int) -> Tensor:
    x = torch.stack([low + high, low - high], axis).flatten(axis - 1, axis)
    if length % 2:
        x = torch.cat([x.narrow(axis, 0, length - 1), low.narrow(axis, -1, 1) / R2], axis)
    return x
