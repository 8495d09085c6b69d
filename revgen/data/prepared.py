"""Arrays of prepared images, in memory or mapped from a file, and what is measured of them."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

PIECE_ENTRIES = 2**20
TRAITS = np.dtype([("digest", "u8"), ("luma_digest", "u8"), ("colour", "u1"), ("brightest", "u1")])
"""Of one image. `colour` is the greatest difference between the channels of a pixel. It and
`brightest` are 255 unless the image is 8-bit grey or RGB."""


@dataclass(frozen=True, eq=False)
class Pixels:
    """Images (N, C, H, W). Those mapped from a file are pickled as its path."""

    array: np.ndarray
    file: Path | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        layout = self.array.shape, self.array.dtype.name
        return (mapped, (self.file, *layout)) if self.file else (Pixels, (self.array,))


def mapped(file: Path, shape: tuple[int, ...], dtype: str) -> Pixels:
    """The images that a file holds as bare bytes, read-only."""
    return Pixels(np.asarray(np.memmap(file, dtype, "r", shape=shape)), file)


def pieces(images: np.ndarray) -> Iterator[np.ndarray]:
    """The images in order, few enough at a time to compute on in little memory."""
    step = max(1, PIECE_ENTRIES // images[0].size)
    return (images[start : start + step] for start in range(0, len(images), step))


def evenly_spaced(n: int, most: int) -> np.ndarray:
    """Up to `most` of the places 0 to n - 1, from all over that range."""
    return np.linspace(0, n - 1, min(n, most)).round().astype(int)


def with_channels(images: np.ndarray, channels: int) -> np.ndarray:
    """uint8 (..., C, H, W) in RGB, or in grey by the luma of ITU-R BT.601, as Pillow rounds it."""
    if images.shape[-3] == channels:
        return images
    if channels == 3:
        return images.repeat(3, -3)
    red, green, blue = np.split(images.astype(np.uint32), 3, -3)
    return ((19595 * red + 38470 * green + 7471 * blue + 2**15) >> 16).astype(np.uint8)


def digest(content: bytes) -> int:
    """A 64-bit hash that is the same on every machine."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def image_stats(images: np.ndarray) -> np.ndarray:
    """The TRAITS of each image. A grey image has the same ones in one channel as in three."""

    def traits(piece: np.ndarray) -> Iterator[tuple[int, ...]]:
        if piece.dtype != np.uint8 or piece.shape[1] not in (1, 3):
            yield from ((*2 * [digest(image.tobytes())], 255, 255) for image in piece)
            return
        colours, brightest = np.ptp(piece, axis=1).max((1, 2)), piece.max((1, 2, 3))
        for i, luma in enumerate(with_channels(piece, 1)):
            of_luma = digest(luma.tobytes())
            whole = digest(piece[i].tobytes()) if colours[i] else of_luma
            yield whole, of_luma, colours[i], brightest[i]

    return np.fromiter((row for piece in pieces(images) for row in traits(piece)), TRAITS)
