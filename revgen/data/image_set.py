"""The result of loading: an `ImageSet`, and `Rows`, a lazy view of some of its images."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from revgen.data.prepared import Pixels, with_channels
from revgen.data.spec import ImageSpec

FIXED_CROPS = 10_000
"""`fixed_crops` takes several crops per image only until it has about this many in all."""


@dataclass(frozen=True, eq=False)
class Rows:
    """A lazy selection of images that indexes like an array (N, C, H, W), reading only on demand.

    Attributes:
        pixels: The underlying storage.
        channels: The channels to return, which may convert 8-bit pictures between grey and RGB.
        indices: Each image's row in `pixels`.
        labels: Each image's class index, or -1.
        digests: A hash of each image's pixels, or of its grey version if it is 8-bit RGB.
        groups: A key that each image shares with its near-duplicates.
        given: The paired input of each image, if this is a set of pairs.
        window: The (height, width) of the crops, if the images are cropped.
        corners: The (top, left) of each image's crop, (N, 2).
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
        """Select images by a boolean mask, a slice or an array of indices."""
        per_image = {k: x[chosen] for k, x in vars(self).items() if isinstance(x, np.ndarray)}
        given = None if self.given is None else self.given.where(chosen)
        return replace(self, **per_image, given=given)

    def inputs(self) -> np.ndarray | None:
        """Read the paired inputs, or return None if there are none."""
        return None if self.given is None else self.given[:]

    def cropped(self, window: tuple[int, int], random: np.random.Generator) -> "Rows":
        """Take one random crop of each image, and the same crop of its paired input."""
        slack = np.subtract(self.pixels.array.shape[2:], window)
        crops: Any = {"window": window, "corners": random.integers(slack + 1, size=(len(self), 2))}
        given = None if self.given is None else replace(self.given, **crops)
        return replace(self, **crops, given=given)

    def fixed_crops(self, window: tuple[int, int] | None) -> "Rows":
        """Take reproducible crops for evaluation, per image about as many as would tile it.

        If `window` is None, the images are left uncropped.
        """
        if window is None:
            return replace(self, window=None)
        most = math.ceil(FIXED_CROPS / max(1, len(self)))
        count = min(math.prod(self.shape[2:]) // math.prod(window), most)
        repeated = self.where(np.arange(len(self)).repeat(count))
        return repeated.cropped(window, np.random.default_rng(0))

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
    """Images of one shape, split into a training part and a held-out part.

    Attributes:
        rows: All the images.
        held_out: A boolean mask of the held-out images. A very small set may have none.
        classes: The sorted class names. Empty if there are fewer than two classes.
        skipped: The files that could not be read, each with the reason.
        fingerprint: A hash of the pixels, labels and split. Moving the files does not change it.
        files: The file name of each image, indexed by `Rows.indices`. Arrays have none.
        held_out_by_source: Whether the source itself holds an image out, indexed in the same way.
        spec, given_spec: How the images were prepared, and their paired inputs if there are any.
    """

    rows: Rows
    held_out: np.ndarray
    classes: tuple[str, ...]
    skipped: tuple[str, ...]
    fingerprint: str
    files: Sequence[str]
    held_out_by_source: np.ndarray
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
        """Select images by a boolean mask."""
        return replace(self, rows=self.rows.where(chosen), held_out=self.held_out[chosen])
