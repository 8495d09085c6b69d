"""A Pillow picture of any mode, depth and size, as a person sees it and a model gets it."""

import contextlib
import functools
import io
import math
from collections.abc import Iterable

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

WHITE_16 = 2**16 - 1
FLOAT_SLACK = 1e-3
SMALLEST_ART = 8


def prepare(picture: Image.Image, size: tuple[int, int], white: int = WHITE_16) -> np.ndarray:
    """The picture upright, in sRGB, on white, scaled to cover `size` and cropped to its centre.

    Args:
        picture: It is turned upright in place.
        size: (height, width).
        white: The value of white, if the picture has more than 8 bits.

    Returns:
        uint8 (3, height, width).

    Raises:
        ValueError: If the picture's values have no known white.
    """
    profile = picture.info.get("icc_profile")
    turn_upright(picture)
    small = _fit(_in_8_bits(picture, white), size)  # What follows is then cheap.
    seen = _in_srgb(small, profile)
    if small.mode in ("LA", "RGBA"):
        seen = Image.composite(seen, Image.new("RGB", seen.size, "white"), small.getchannel("A"))
    return np.asarray(seen).transpose(2, 0, 1)


def turn_upright(picture: Image.Image) -> None:
    """Decode the picture and apply its orientation tag, in place."""
    picture.load()
    with contextlib.suppress(Exception):  # Viewers too show a picture whose tags are damaged.
        ImageOps.exif_transpose(picture, in_place=True)


def is_deep(picture: Image.Image) -> bool:
    """Whether the picture holds whole numbers of more than 8 bits."""
    return picture.mode.startswith("I")


def pixel_art_notes(pictures: Iterable[Image.Image], size: tuple[int, int]) -> list[str]:
    """A remark if every picture is a smaller one enlarged, and `size` is not that one's."""
    block, sizes = 0, set()
    for picture in pictures:
        block = math.gcd(block, _block_side(picture))
        sizes.add((picture.height, picture.width))
        if block == 1:
            return []
    height, width = (side // block for side in max(sizes, default=(0, 0))) if block else (0, 0)
    if min(height, width) < SMALLEST_ART or size == (height, width):
        return []
    return [
        f"The images look like pixel art of {height}x{width}, enlarged {block} times. To train on "
        f"its own pixels, set data.size={height if height == width else f'[{height},{width}]'}."
    ]


def _in_8_bits(picture: Image.Image, white: int) -> Image.Image:
    """The picture in a mode that can be resampled, with any transparency as a channel."""
    if is_deep(picture) or picture.mode == "F":
        return _scaled(picture, white if is_deep(picture) else 1)
    if picture.mode in ("CMYK", "LAB"):
        return picture
    mode = "L" if picture.mode in ("1", "L", "LA", "La") else "RGB"
    mode += "A" if picture.has_transparency_data else ""
    return picture if picture.mode == mode else picture.convert(mode)


def _scaled(picture: Image.Image, white: int) -> Image.Image:
    """Pillow's own conversion would clip everything above 255."""
    values = np.asarray(picture)
    low, high = values.min(), values.max()
    if not (low >= -FLOAT_SLACK and high <= white + FLOAT_SLACK):
        kind = "integer" if is_deep(picture) else "float"
        raise ValueError(
            f"its {kind} values run from {low:g} to {high:g}; scale them to 0..{white}"
        )
    levels = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    if getattr(picture, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
        levels = 255 - levels  # A TIFF in which 0 is white; Pillow inverts only 8-bit ones.
    if "transparency" in picture.info:
        levels[values == picture.info["transparency"]] = 255
    return Image.fromarray(levels)


def _fit(picture: Image.Image, size: tuple[int, int]) -> Image.Image:
    height, width = size
    scale = min(picture.height / height, picture.width / width)
    left = max(0, picture.width - scale * width) / 2
    top = max(0, picture.height - scale * height) / 2
    box = (left, top, picture.width - left, picture.height - top)
    if scale == 1:  # Half a pixel off centre is better than a blur.
        return picture.crop((int(left), int(top), int(left) + width, int(top) + height))
    if scale.is_integer() and _block_side(picture) % scale == 0:
        return picture.resize((width, height), Image.Resampling.NEAREST, box)
    return picture.resize((width, height), Image.Resampling.LANCZOS, box, reducing_gap=3)


def _block_side(picture: Image.Image) -> int:
    """The side of the largest squares, each of one colour, that tile the picture."""

    def spacing(x: np.ndarray) -> int:
        edges = np.flatnonzero((x[:, 1:] != x[:, :-1]).any((0, 2))) + 1
        return math.gcd(x.shape[1], *edges.tolist())

    middle = picture.height // 2
    row = picture.crop((0, middle, picture.width, middle + 1))
    if spacing(np.atleast_3d(np.asarray(row))) == 1:
        return 1  # One row settles it for a photo.
    whole = np.atleast_3d(np.asarray(picture))
    return math.gcd(spacing(whole), spacing(whole.swapaxes(0, 1)))


def _in_srgb(picture: Image.Image, profile: object) -> Image.Image:
    """In RGB, without its alpha."""
    mode = {"LA": "L", "RGBA": "RGB"}.get(picture.mode, picture.mode)
    transform = _transform(profile, mode) if isinstance(profile, bytes) else None
    return transform.apply(picture.convert(mode)) if transform else picture.convert("RGB")


@functools.lru_cache(maxsize=32)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is damaged or made for another mode, which viewers also ignore."""
    try:
        return ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except ImageCms.PyCMSError:
        return None
