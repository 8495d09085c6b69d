"""Draws the random holes and downscalings that train a model to inpaint and to upscale."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from revgen.networks.interface import NOTHING_KNOWN

SEGMENTS = 4
"""The number of straight segments in each stroke."""


def block_means(x: Tensor, level: int) -> Tensor:
    """Downscale images (N, C, H, W) by 2^level. Blocks at the far edges may be smaller."""
    return F.avg_pool2d(x, 2**level, ceil_mode=True)


def enlarged(x: Tensor, factor: int, size: Any) -> Tensor:
    """Upscale images by repeating each pixel `factor` times on both axes, and crop to `size`."""
    blocks = x[..., None, :, None].expand(*x.shape[:-1], factor, x.shape[-1], factor)
    return blocks.flatten(-4, -3).flatten(-2)[..., : size[0], : size[1]]


def margin(side: int, factor: int) -> int:
    """The width of a tile's border, which gives context to the middle part that the tile generates.

    `factor` is the upscaling factor, or 1 for inpainting. A tile that is too small has no border.
    """
    wanted = side // 4 if factor == 1 else max(1, side // 8 // factor) * factor
    return wanted if side >= 2 * wanted + max(wanted, factor) else 0


def random_known(
    x: Tensor, bins: Tensor | float, share: float, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    """Draw the `known` and `missing` of a `Condition`, for a fraction `share` of the images x.

    Each of those images gets either a hole or a downscaling by 2, 4 or 8. Downscaled images are
    jittered within their `bins`, because the ones that users give have been rounded.
    """
    options: dict[str, Any] = {"generator": generator, "device": x.device, "dtype": x.dtype}
    n, size = len(x), x.shape[2:]
    is_shown, kind, level, coin = torch.rand(4, n, 1, 1, 1, **options)
    level = 1 + (level > 0.25).to(x) + (level > 0.8).to(x)
    known, in_tile = x, tile_holes(n, size, 1, options)
    holes = torch.where(kind < 0.22, boxes(n, size, options), strokes(n, size, options))
    holes = torch.where(
        kind < 0.4, holes, torch.where(coin < 0.5, in_tile, ~boxes(n, size, options))
    )
    missing = NOTHING_KNOWN * holes.to(x)
    for k in range(1, NOTHING_KNOWN):
        small = block_means(x, k)
        small = small + bins * (torch.rand(small.shape, **options) - 0.5)
        is_reduced = (kind >= 0.55) & (level == k)
        lacking = tile_holes(n, size, 2**k, options) | (coin < 0.7)
        missing = torch.where(is_reduced, k * lacking.to(x), missing)
        known = torch.where(is_reduced & lacking, enlarged(small, 2**k, size), known)
    return known, missing.masked_fill(is_shown >= share, NOTHING_KNOWN)


def centre(size: Any) -> Tensor:
    """The mask (H, W) of a central hole, of half the height and half the width."""
    y, x = ((2 * places - 1).abs() <= 0.5 for places in _places(size, {"device": "cpu"}))
    return y & x


def boxes(n: int, size: Any, options: dict[str, Any]) -> Tensor:
    """Random masks (n, 1, H, W) of one rectangle each, which often touches an edge."""
    extent, place = torch.rand(2, 2, n, 1, 1, 1, **options)
    extent = 0.2 + 0.6 * extent
    start = ((1 - extent) * (1.4 * place - 0.2)).clamp(min=0).minimum(1 - extent)
    y, x = _places(size, options)
    return (y > start[0]) & (y < (start + extent)[0]) & (x > start[1]) & (x < (start + extent)[1])


def strokes(n: int, size: Any, options: dict[str, Any]) -> Tensor:
    """Random masks (n, 1, H, W) of one zigzag line each, from 6% to 24% of the side wide."""
    corners = torch.rand(2, n, SEGMENTS + 1, 1, 1, **options)
    radius = 0.03 + 0.09 * torch.rand(n, 1, 1, 1, **options)
    (dy, dx), (y, x) = corners.diff(dim=2), _places(size, options)
    y, x = y - corners[0, :, :-1], x - corners[1, :, :-1]
    along = ((y * dy + x * dx) / (dy**2 + dx**2 + 1e-9)).clamp(0, 1)
    return ((y - along * dy) ** 2 + (x - along * dx) ** 2).amin(1, keepdim=True) < radius**2


def tile_holes(n: int, size: Any, factor: int, options: dict[str, Any]) -> Tensor:
    """Random masks (n, 1, H, W) like those that tiled sampling meets.

    Each covers the middle of a tile, and those parts of its border that are not generated yet.
    """
    undrawn = torch.rand(n, 1, 3, 3, **options) < torch.rand(n, 1, 1, 1, **options)
    undrawn[..., 1, 1].fill_(True)
    for axis, side in zip((2, 3), size, strict=True):
        pixels, edge = torch.arange(side, device=options["device"]), margin(side, factor)
        end = (side - edge) // factor * factor if edge else side
        undrawn = undrawn.index_select(axis, (pixels >= edge).long() + (pixels >= end))
    return undrawn


def _places(size: Any, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The coordinates of the pixels' centres, from 0 to 1: rows (H, 1) and columns (W,)."""
    y, x = ((torch.arange(side, device=options["device"]) + 0.5) / side for side in size)
    return y[:, None], x
