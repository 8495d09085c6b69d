"""Resizing 8-bit Pillow images, with their colour profile, orientation and transparency applied."""

import contextlib
import functools
import io
import math
from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageCms, ImageOps

from revgen.data.array_frames import centre_box
from revgen.data.spec import as_key
from revgen.storage.output import command_line

SMALLEST_ART = 8


def prepare_picture(
    picture: Image.Image, size: tuple[int, int], profile: object, alpha: bool
) -> np.ndarray:
    """Scale a picture to cover `size`, crop its centre and convert it to sRGB, as uint8 (H, W, C).

    With `alpha` the result is RGBA. Otherwise it is RGB, composited on white.
    """
    small = _fit(_resamplable(picture), size)  # Resize first, so that the rest is cheap.
    result = _in_srgb(small, profile)
    opacity = small.getchannel("A") if small.mode in ("LA", "RGBA") else None
    if alpha:
        result.putalpha(opacity or 255)
    elif opacity:
        result = Image.composite(result, Image.new("RGB", result.size, "white"), opacity)
    return np.asarray(result)


def turn_upright(picture: Image.Image) -> None:
    """Decode the picture and apply its orientation tag, in place."""
    picture.load()
    with contextlib.suppress(Exception):  # Ignore damaged tags, as image viewers do.
        ImageOps.exif_transpose(picture, in_place=True)


def pixel_art_notes(pictures: Iterable[Image.Image], size: tuple[int, int]) -> list[str]:
    """Return a warning if all pictures are enlarged pixel art and `size` is not its native size."""
    block, sizes = 0, set()
    for picture in pictures:
        block = math.gcd(block, _block_side(picture))
        sizes.add((picture.height, picture.width))
        if block == 1:
            return []
    height, width = (side // block for side in max(sizes, default=(0, 0))) if block else (0, 0)
    if min(height, width) < SMALLEST_ART or size == (height, width):
        return []
    key = command_line(f"data.size={as_key((height, width))}".replace(" ", ""))
    return [
        f"The images look like pixel art of {height}x{width}, enlarged {block} times. To train on "
        f"its own pixels, set {key}."
    ]


def _resamplable(picture: Image.Image) -> Image.Image:
    """Convert to a mode that Pillow can resample, with any transparency as an alpha channel."""
    if picture.mode in ("CMYK", "LAB"):
        return picture
    mode = "L" if picture.mode in ("1", "L", "LA", "La") else "RGB"
    mode += "A" if picture.has_transparency_data else ""
    return picture if picture.mode == mode else picture.convert(mode)


def _fit(picture: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Scale and crop to `size`. Pixel art enlarged by a whole factor is reduced exactly."""
    (height, width), (scale, box) = size, centre_box(picture.size[::-1], size)
    if scale == 1:  # Crop at whole pixels, since a half-pixel shift would blur.
        return picture.crop((int(box[0]), int(box[1]), int(box[0]) + width, int(box[1]) + height))
    if scale.is_integer() and _block_side(picture) % scale == 0:
        return picture.resize((width, height), Image.Resampling.NEAREST, box)
    return picture.resize((width, height), Image.Resampling.LANCZOS, box, reducing_gap=3)


def _block_side(picture: Image.Image) -> int:
    """Return the side of the largest single-colour squares that tile the picture."""

    def spacing(x: np.ndarray) -> int:
        edges = np.flatnonzero((x[:, 1:] != x[:, :-1]).any((0, 2))) + 1
        return math.gcd(x.shape[1], *edges.tolist())

    middle = picture.height // 2
    row = picture.crop((0, middle, picture.width, middle + 1))
    if spacing(np.atleast_3d(np.asarray(row))) == 1:
        return 1  # For a photo, one row is enough to tell.
    pixels = np.atleast_3d(np.asarray(picture))
    return math.gcd(spacing(pixels), spacing(pixels.swapaxes(0, 1)))


def _in_srgb(picture: Image.Image, profile: object) -> Image.Image:
    """Convert to RGB through the ICC profile, if there is one, and drop the alpha channel."""
    mode = {"LA": "L", "RGBA": "RGB"}.get(picture.mode, picture.mode)
    transform = _transform(profile, mode) if isinstance(profile, bytes) else None
    return transform.apply(picture.convert(mode)) if transform else picture.convert("RGB")


@functools.lru_cache(maxsize=32)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Build the transform to sRGB. A damaged or mismatched profile gives None, and is ignored."""
    try:
        return ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except ImageCms.PyCMSError:
        return None
