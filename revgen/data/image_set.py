"""A set of images to train on."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from revgen.data.prepared import Pixels, with_channels
from revgen.data.spec import ImageSpec

FIXED_CROPS = 10_000


@dataclass(frozen=True, eq=False)
class Rows:
    """Some of the images of an array, as (N, C, H, W). Only what is indexed is read.

    Attributes:
        indices: Their places in `pixels`.
        labels: Each one's place among the classes, or -1.
        digests: A hash of each one's values, or of its grey levels if it is 8-bit RGB.
        groups: A hash that each one shares with its near-duplicates.
        given: The input that is paired with each, if they are pairs.
        window: The (height, width) that each is cropped to, if they are crops.
        corners: The top and the left of each one's crop, (N, 2).
    """

    pixels: Pixels
    channels: int
    indices: np.ndarray
    labels: np.ndarray
    digests: np.ndarray
    groups: np.ndarray
    given: "Rows | None" = None
    window: tuple[int, int] | None = None
    corners: np.ndarray | None = None

    def where(self, chosen: Any) -> "Rows":
        """Those that a mask, a slice or an array of places chooses."""
        each = {k: x[chosen] for k, x in vars(self).items() if isinstance(x, np.ndarray)}
        return replace(self, **each, given=None if self.given is None else self.given.where(chosen))

    def inputs(self) -> np.ndarray | None:
        """The images that they are paired with, if they are pairs."""
        return None if self.given is None else self.given[:]

    def cropped(self, window: tuple[int, int], random: np.random.Generator) -> "Rows":
        """A random crop of each, and the same crop of its input."""
        room = np.subtract(self.pixels.array.shape[2:], window)
        crops: Any = {"window": window, "corners": random.integers(room + 1, size=(len(self), 2))}
        given = None if self.given is None else replace(self.given, **crops)
        return replace(self, **crops, given=given)

    def fixed_crops(self, window: tuple[int, int] | None) -> "Rows":
        """The same crops each time, about as many as would cover them. No window crops nothing."""
        if window is None or len(self) == 0:
            return replace(self, window=window)
        each = min(math.prod(self.shape[2:]) // math.prod(window), -(-FIXED_CROPS // len(self)))
        return self.where(np.arange(len(self)).repeat(each)).cropped(
            window, np.random.default_rng(0)
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """(N, C, H, W)."""
        return len(self), self.channels, *(self.window or self.pixels.array.shape[2:])

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> np.ndarray:
        if self.window is None or self.corners is None:
            return with_channels(self.pixels.array[self.indices[index]], self.channels)
        windows = np.lib.stride_tricks.sliding_window_view(self.pixels.array, self.window, (2, 3))
        top, left = self.corners[index].T
        return with_channels(windows[self.indices[index], :, top, left], self.channels)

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
        form, given_form: What they were prepared as, and their inputs if they are pairs.
    """

    rows: Rows
    held_out: np.ndarray
    classes: tuple[str, ...]
    skipped: tuple[str, ...]
    fingerprint: str
    spec: ImageSpec
    given_spec: ImageSpec | None = None

    @functools.cached_property
    def train(self) -> Rows:
        """The images to train on."""
        return self.rows.where(~self.held_out)

    @functools.cached_property
    def val(self) -> Rows:
        """The held-out images."""
        return self.rows.where(self.held_out)

    def where(self, chosen: np.ndarray) -> "ImageSet":
        """The set with only the images that a mask chooses."""
        return replace(self, rows=self.rows.where(chosen), held_out=self.held_out[chosen])
