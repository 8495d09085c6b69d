"""A set of images, and how pictures of any size and mode are brought to one shape."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from PIL import Image, ImageOps

from revgen.errors import RevgenError, check_choice, check_integer

MAX_SIDE = 1024
LARGEST_KEPT_SIDE = 128
DEFAULT_SIDE = 32
HELD_OUT_ONE_IN = 20

Size = int | tuple[int, int] | list[int] | None
"""A side, or (height, width), or None to follow the data."""


@dataclass(frozen=True)
class ImageSet:
    """Images as uint8 (N, C, H, W).

    Attributes:
        train: The images to train on.
        val: The held-out images. A very small set may have none.
        skipped: The files that could not be read, each with its reason.
    """

    train: np.ndarray
    val: np.ndarray
    skipped: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    train_labels: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    val_labels: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    fingerprint: str = ""


def check_format(size: Size, channels: int | None) -> None:
    """Refuse a size or a number of channels that no model can have."""
    if size is not None:
        for side in size if isinstance(size, list | tuple) and len(size) == 2 else [size]:
            check_integer("data.size", side, 1, MAX_SIDE)
    if channels is not None:
        check_integer("data.channels", channels, 1)
        check_choice("data.channels", channels, (1, 3))


def choose_size(size: Size, found: Iterable[tuple[int, int]]) -> tuple[int, int]:
    """(height, width): as asked, or the images' own if it is small and shared, or the default."""
    if size is not None:
        return (size[0], size[1]) if isinstance(size, list | tuple) else (size, size)
    sizes = iter(found)
    first = next(sizes, None)
    if first and max(first) <= LARGEST_KEPT_SIDE and all(other == first for other in sizes):
        return first
    return DEFAULT_SIDE, DEFAULT_SIDE


def prepare(picture: Image.Image, size: tuple[int, int]) -> np.ndarray:
    """A picture in 8-bit RGB, on white, scaled to cover `size` and cropped to it: (3, H, W)."""
    if picture.mode.startswith("I;16"):  # Pillow's own conversion would clip.
        picture = Image.fromarray((np.asarray(picture) / 257).round().astype(np.uint8))
    if picture.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no fixed white; save it with 8 or 16 bits")
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    picture = ImageOps.fit(picture.convert("RGB"), size[::-1], Image.Resampling.LANCZOS)
    return np.asarray(picture).transpose(2, 0, 1)


def with_channels(images: ImageSet, channels: int | None) -> ImageSet:
    """The images in grey or RGB: as asked, or by default in grey if none of them has colour."""
    if len(images.train) == 0:
        raise RevgenError(
            "There are no images to train on. Give at least one that is not held out."
        )
    if channels is None:
        channels = 3 if any((image != image[:1]).any() for image in images.train) else 1

    def convert(x: np.ndarray) -> np.ndarray:
        if x.shape[1] == 3 and channels == 1 and len(x):
            strip = Image.fromarray(x.transpose(0, 2, 3, 1).reshape(-1, x.shape[3], 3))
            return np.array(strip.convert("L")).reshape(len(x), 1, *x.shape[2:])
        return x if x.shape[1] == channels else x[:, :1].repeat(channels, 1)

    return ImageSet(convert(images.train), convert(images.val), images.skipped)


def hold_out(images: np.ndarray) -> np.ndarray:
    """Which images to hold out: about 5%, by content, so that copies stay on one side."""
    held = np.array([zlib.crc32(image.tobytes()) % HELD_OUT_ONE_IN == 0 for image in images], bool)
    return held if 2 * held.sum() < len(held) else np.zeros_like(held)
