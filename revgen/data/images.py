"""A set of images to train on."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from revgen.data.form import Form
from revgen.data.pixels import Pixels, with_channels


@dataclass(frozen=True, eq=False)
class Rows:
    """Some of the images of an array, as (N, C, H, W). Only what is indexed is read.

    Attributes:
        indices: Their places in `pixels`.
        labels: Each one's place among the classes, or -1.
        digests: A hash of each one's values, or of its grey levels if it is 8-bit RGB.
        groups: A hash that each one shares with its near-duplicates.
    """

    pixels: Pixels
    channels: int
    indices: np.ndarray
    labels: np.ndarray
    digests: np.ndarray
    groups: np.ndarray

    def where(self, chosen: np.ndarray) -> "Rows":
        """Those that a mask or an array of places chooses."""
        parts = self.indices, self.labels, self.digests, self.groups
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
        form: What they were prepared as.
    """

    rows: Rows
    held_out: np.ndarray
    classes: tuple[str, ...]
    skipped: tuple[str, ...]
    fingerprint: str
    form: Form

    @functools.cached_property
    def train(self) -> Rows:
        """The images to train on."""
        return self.rows.where(~self.held_out)

    @functools.cached_property
    def val(self) -> Rows:
        """The held-out images."""
        return self.rows.where(self.held_out)
