"""A set of images to train on, and the shapes that it may have."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from revgen.data.pixels import Pixels, with_channels
from revgen.errors import check_choice, check_integer

MAX_SIDE = 1024
LARGEST_KEPT_SIDE = 128
DEFAULT_SIDE = 32

Size = int | tuple[int, int] | list[int] | None
"""A side, or (height, width), or None to follow the data."""


@dataclass(frozen=True, eq=False)
class Rows:
    """Some of the images of an array, as uint8 (N, C, H, W). Only what is indexed is read.

    Attributes:
        indices: Their places in `pixels`.
        labels: Each one's place among the classes, or -1.
        digests: A hash of each one's grey levels.
    """

    pixels: Pixels
    channels: int
    indices: np.ndarray
    labels: np.ndarray
    digests: np.ndarray

    def where(self, chosen: np.ndarray) -> "Rows":
        """Those that a mask or an array of places chooses."""
        parts = self.indices, self.labels, self.digests
        return Rows(self.pixels, self.channels, *(part[chosen] for part in parts))

    @property
    def shape(self) -> tuple[int, ...]:
        """(N, C, H, W)."""
        return len(self), self.channels, *self.pixels.array.shape[2:]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> np.ndarray:
        return with_channels(self.pixels.array[self.indices[index]], self.channels)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Images of one shape, split in two.

    Attributes:
        rows: All of them.
        held_out: For each, whether it is kept from training. A very small set may keep none.
        classes: The sorted names of the classes, or none if there are fewer than two.
        skipped: The files that could not be read, each with the cause.
        fingerprint: Changes with the pixels, labels or split, but not with where they are kept.
        white: The value of white in its 16-bit files, or 0 if it has none.
    """

    rows: Rows
    held_out: np.ndarray
    classes: tuple[str, ...]
    skipped: tuple[str, ...]
    fingerprint: str
    white: int

    @functools.cached_property
    def train(self) -> Rows:
        """The images to train on."""
        return self.rows.where(~self.held_out)

    @functools.cached_property
    def val(self) -> Rows:
        """The held-out images."""
        return self.rows.where(self.held_out)


def check_format(size: Size, channels: int | None) -> None:
    """Refuse a size or a number of channels that no model can have."""
    if size is not None:
        for side in size if isinstance(size, list | tuple) and len(size) == 2 else [size]:
            check_integer("data.size", side, 1, MAX_SIDE)
    if channels is not None:
        check_integer("data.channels", channels, 1)
        check_choice("data.channels", channels, (1, 3))


def asked_size(size: Size) -> tuple[int, int] | None:
    """(height, width), if one was asked for."""
    if size is None:
        return None
    height, width = size if isinstance(size, list | tuple) else (size, size)
    return int(height), int(width)


def choose_size(size: Size, found: Iterable[tuple[int, int]]) -> tuple[int, int]:
    """(height, width): as asked, or the images' own if it is small and shared, or the default."""
    if asked := asked_size(size):
        return asked
    sizes = iter(found)
    first = next(sizes, None)
    if first and max(first) <= LARGEST_KEPT_SIDE and all(other == first for other in sizes):
        return first
    return DEFAULT_SIDE, DEFAULT_SIDE
