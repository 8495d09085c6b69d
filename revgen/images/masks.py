"""The random holes and reductions on which training prepares a model to inpaint and to upscale."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from revgen.networks.interface import NOTHING_KNOWN

SEGMENTS = 4
"""Of each stroke."""


def block_means(x: Tensor, level: int) -> Tensor:
    """Images (N, C, H, W) reduced 2^level times. Blocks at the far edges may be smaller."""
    return F.avg_pool2d(x, 2**level, ceil_mode=True)


def enlarged(x: Tensor, factor: int, size: Any) -> Tensor:
    """Images with each pixel repeated over its block, cut to this size."""
    blocks = x[..., None, :, None].expand(*x.shape[:-1], factor, x.shape[-1], factor)
    return blocks.flatten(-4, -3).flatten(-2)[..., : size[0], : size[1]]


def margin(side: int, factor: int) -> int:
    """How much of a tile, on each side, only shows what lies around the part that it draws.

    `factor` is that of an enlargement, or 1 for a hole.
    """
    wanted = side // 4 if factor == 1 else max(1, side // 8 // factor) * factor
    return wanted if side >= 2 * wanted + max(wanted, factor) else 0


def random_known(
    x: Tensor, bins: Tensor | float, share: float, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    """The `known` and `missing` of a `Condition`, in which this share of images x has a known part.

    Small images are moved within their `bins`, as rounding moves those that users give.
    """
    options: dict[str, Any] = {"generator": generator, "device": x.device, "dtype": x.dtype}
    n, size = len(x), x.shape[2:]
    is_shown, kind, level, coin = torch.rand(4, n, 1, 1, 1, **options)
    level = 1 + (level > 0.25).to(x) + (level > 0.8).to(x)
    known, in_tile = x, frames(n, size, 1, options)
    holes = torch.where(kind < 0.22, boxes(n, size, options), strokes(n, size, options))
    holes = torch.where(
        kind < 0.4, holes, torch.where(coin < 0.5, in_tile, ~boxes(n, size, options))
    )
    missing = NOTHING_KNOWN * holes.to(x)
    for k in range(1, NOTHING_KNOWN):
        small = block_means(x, k)
        small = small + bins * (torch.rand(small.shape, **options) - 0.5)
        is_reduced = (kind >= 0.55) & (level == k)
        lacking = frames(n, size, 2**k, options) | (coin < 0.7)
        missing = torch.where(is_reduced, k * lacking.to(x), missing)
        known = torch.where(is_reduced & lacking, enlarged(small, 2**k, size), known)
    return known, missing.masked_fill(is_shown >= share, NOTHING_KNOWN)


def centre(size: Any) -> Tensor:
    """The mask (H, W) of a hole in the middle, of half the height and half the width."""
    y, x = ((2 * places - 1).abs() <= 0.5 for places in _places(size, {"device": "cpu"}))
    return y & x


def boxes(n: int, size: Any, options: dict[str, Any]) -> Tensor:
    """Masks (n, 1, H, W) of a rectangle each, which often reaches an edge."""
    extent, place = torch.rand(2, 2, n, 1, 1, 1, **options)
    extent = 0.2 + 0.6 * extent
    start = ((1 - extent) * (1.4 * place - 0.2)).clamp(min=0).minimum(1 - extent)
    y, x = _places(size, options)
    return (y > start[0]) & (y < (start + extent)[0]) & (x > start[1]) & (x < (start + extent)[1])


def strokes(n: int, size: Any, options: dict[str, Any]) -> Tensor:
    """Masks (n, 1, H, W) of a zigzag line each, from 6% to 24% of the side wide."""
    corners = torch.rand(2, n, SEGMENTS + 1, 1, 1, **options)
    radius = 0.03 + 0.09 * torch.rand(n, 1, 1, 1, **options)
    (dy, dx), (y, x) = corners.diff(dim=2), _places(size, options)
    y, x = y - corners[0, :, :-1], x - corners[1, :, :-1]
    along = ((y * dy + x * dx) / (dy**2 + dx**2 + 1e-9)).clamp(0, 1)
    return ((y - along * dy) ** 2 + (x - along * dx) ** 2).amin(1, keepdim=True) < radius**2


def frames(n: int, size: Any, factor: int, options: dict[str, Any]) -> Tensor:
    """Masks (n, 1, H, W) of a tile's middle, and of those neighbours that are yet to be drawn."""
    undrawn = torch.rand(n, 1, 3, 3, **options) < torch.rand(n, 1, 1, 1, **options)
    undrawn[..., 1, 1].fill_(True)
    for axis, side in zip((2, 3), size, strict=True):
        pixels, edge = torch.arange(side, device=options["device"]), margin(side, factor)
        end = (side - edge) // factor * factor if edge else side
        undrawn = undrawn.index_select(axis, (pixels >= edge).long() + (pixels >= end))
    return undrawn


def _places(size: Any, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The pixels' centres from 0 to 1, down (H, 1) and across (W,)."""
    y, x = ((torch.arange(side, device=options["device"]) + 0.5) / side for side in size)
    return y[:, None], x
