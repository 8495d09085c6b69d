"""Arrays of prepared images, in memory or memory-mapped, and their hashes and colour statistics."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

CHUNK_ENTRIES = 2**20
STATS = np.dtype([("digest", "u8"), ("luma_digest", "u8"), ("colour", "u1"), ("brightest", "u1")])
"""The record that `image_stats` computes for one image.

`digest` is a hash of its pixels, and `luma_digest` of its grey version. `colour` is the largest
difference between the channels of any pixel, and `brightest` the largest value. Unless the image is
8-bit grey or RGB, the two hashes are equal and the other two fields are 255.
"""


@dataclass(frozen=True, eq=False)
class Pixels:
    """Images (N, C, H, W). If they are memory-mapped, pickling stores the path and not the data."""

    array: np.ndarray
    file: Path | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        layout = self.array.shape, self.array.dtype.name
        return (memory_mapped, (self.file, *layout)) if self.file else (Pixels, (self.array,))


def memory_mapped(file: Path, shape: tuple[int, ...], dtype: str) -> Pixels:
    """Map a file of raw pixels into memory, read-only."""
    return Pixels(np.asarray(np.memmap(file, dtype, "r", shape=shape)), file)


def chunks(x: np.ndarray, rows: int | None = None) -> Iterator[np.ndarray]:
    """Yield slices of the first axis, of `rows` rows or by default about a million entries."""
    rows = rows or max(1, CHUNK_ENTRIES // x[0].size)
    return (x[start : start + rows] for start in range(0, len(x), rows))


def evenly_spaced(n: int, most: int) -> np.ndarray:
    """Return at most `most` indices, spread evenly from 0 to n - 1."""
    return np.linspace(0, n - 1, min(n, most)).round().astype(int)


def with_channels(images: np.ndarray, channels: int) -> np.ndarray:
    """Convert uint8 images (..., C, H, W) between grey and RGB. Grey is Pillow's BT.601 luma."""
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
    """Compute STATS for each image. A grey image gets the same in one channel as in three."""

    def stats(chunk: np.ndarray) -> Iterator[tuple[int, ...]]:
        if chunk.dtype != np.uint8 or chunk.shape[1] not in (1, 3):
            yield from ((*2 * [digest(image.tobytes())], 255, 255) for image in chunk)
            return
        colours, brightest = np.ptp(chunk, axis=1).max((1, 2)), chunk.max((1, 2, 3))
        for i, luma in enumerate(with_channels(chunk, 1)):
            of_luma = digest(luma.tobytes())
            of_colour = digest(chunk[i].tobytes()) if colours[i] else of_luma
            yield of_colour, of_luma, colours[i], brightest[i]

    return np.fromiter((row for chunk in chunks(images) for row in stats(chunk)), STATS)
