"""Converting one decoded image, a `Frame`, to a set's spec.

A frame is either a Pillow image, which `pillow_frames` resizes, or an array, which `array_frames`
resizes.
"""

import contextlib
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from revgen.data.array_frames import ArrayFrame, UnusableImageError, prepare_array, to_dtype
from revgen.data.pillow_frames import prepare_picture, turn_upright
from revgen.data.prepared import with_channels
from revgen.data.spec import OWN_SIZE, Header, ImageSpec, as_key

MAX_PIXELS = 120_000_000
TOO_LARGE = f"more than the limit of {MAX_PIXELS:,} pixels; save it smaller"

Frame = Image.Image | ArrayFrame


def header(frame: Frame) -> Header:
    """Describe a frame. An 8-bit picture is decoded only if its transparency has to be checked."""
    if isinstance(frame, Image.Image) and _is_deep(frame):
        frame = _as_array_frame(frame)
    if isinstance(frame, ArrayFrame):
        x = frame.array
        uses_alpha = frame.alpha and x[..., -1].min() < np.iinfo(x.dtype).max
        return Header(x.shape[0], x.shape[1], frame.channels, x.dtype.name, bool(uses_alpha))
    size = size_of(frame)
    uses_alpha = frame.has_transparency_data and np.array(frame.convert("RGBA"))[..., 3].min() < 255
    return Header(*size, 1 if frame.mode[0] in "1L" else 3, "uint8", bool(uses_alpha))


def size_of(frame: Frame) -> tuple[int, int]:
    """Return (height, width) after the EXIF orientation is applied."""
    if isinstance(frame, ArrayFrame):
        return frame.array.shape[0], frame.array.shape[1]
    # For a TIFF, Pillow has already applied the orientation to the size.
    is_sideways = frame.format != "TIFF" and orientation(frame) in (5, 6, 7, 8)
    return frame.size if is_sideways else frame.size[::-1]


def tiles(image: np.ndarray, size: tuple[int, int]) -> list[np.ndarray]:
    """Cover an image (C, H, W) with tiles of this size, overlapping as little as possible."""
    if image.shape[1] < size[0] or image.shape[2] < size[1]:
        raise UnusableImageError(f"it is smaller than the tiles, of data.size={as_key(size)}")
    tops, lefts = (
        np.linspace(0, own - side, -(-own // side)).astype(int)
        for own, side in zip(image.shape[1:], size, strict=True)
    )
    return [image[:, y : y + size[0], x : x + size[1]] for y in tops for x in lefts]


def orientation(picture: Image.Image) -> int | None:
    """Return the EXIF orientation, or None if the tags are missing or damaged."""
    with contextlib.suppress(Exception):
        # Call the base class, because the PNG plugin's override decodes the whole file.
        return Image.Image.getexif(picture).get(ExifTags.Base.Orientation)
    return None


def upright_copy(picture: Any) -> Image.Image:
    """Return a copy of the picture with its EXIF orientation applied."""
    turn_upright(copy := picture.copy())
    return copy


def as_picture(frame: Frame) -> Image.Image | None:
    """Return the frame as a Pillow image, or None for an array that is not 8-bit grey or RGB."""
    if isinstance(frame, Image.Image):
        return frame
    if frame.array.dtype != np.uint8 or frame.channels not in (1, 3):
        return None
    return Image.fromarray(frame.array[..., 0] if frame.array.shape[2] == 1 else frame.array)


def dtype_of(frame: Frame) -> str:
    """Return the name of the dtype that the frame is stored in."""
    return header(frame).dtype if isinstance(frame, ArrayFrame) or _is_deep(frame) else "uint8"


def prepare(frame: Frame, spec: ImageSpec) -> np.ndarray:
    """Convert a frame to `spec`, and return it as (C, H, W). A Pillow image is rotated in place.

    Raises:
        UnusableImageError: If the frame's channels or values do not fit the spec.
    """
    profile = frame.info.get("icc_profile") if isinstance(frame, Image.Image) else None
    if isinstance(frame, Image.Image) and _is_deep(frame):
        frame = _as_array_frame(frame, spec.white_level or 2**16 - 1)
    if isinstance(frame, ArrayFrame):
        if frame.array.shape[0] * frame.array.shape[1] > MAX_PIXELS:
            raise UnusableImageError(f"it has {TOO_LARGE}")
        frame = frame._replace(array=to_dtype(frame.array, spec))
        frame = (spec.is_picture and as_picture(frame)) or frame

    if isinstance(frame, Image.Image):
        turn_upright(frame)
    own = frame.array.shape[:2] if isinstance(frame, ArrayFrame) else frame.size[::-1]
    if spec.size == OWN_SIZE or spec.fit == "tiles":
        zoomed: Any = tuple(max(1, round(side * spec.zoom)) for side in own)
        spec = spec._replace(size=zoomed, fit="crop")
    if isinstance(frame, ArrayFrame):
        x = prepare_array(frame, spec._replace(size=_inner_size(own, spec)))
    elif spec.is_picture:
        x = prepare_picture(frame, _inner_size(own, spec), profile, spec.alpha)
        x = with_channels(x.transpose(2, 0, 1), spec.channels).transpose(1, 2, 0)
        x = to_dtype(x, spec)
    else:
        raise UnusableImageError(f"it is a picture, and the set has {spec.channels} channels")
    if spec.alpha:
        x = x * (x[..., 3:] > 0)  # Zero the colour of transparent pixels, so it is not learned.
    return np.ascontiguousarray(_padded(x, spec).transpose(2, 0, 1))


def _is_deep(picture: Image.Image) -> bool:
    """Whether a Pillow image has more than 8 bits per value."""
    return picture.mode[0] in "IF"


def _as_array_frame(picture: Image.Image, white_level: int = 2**16 - 1) -> ArrayFrame:
    """Convert a grey Pillow image of more than 8 bits, turning a transparent value into alpha."""
    turn_upright(picture)
    x = np.atleast_3d(np.asarray(picture))
    if picture.format == "PPM" and picture.mode == "I":  # Pillow widens its 16 bits to 32.
        x = x.astype(np.uint16)
    if getattr(picture, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
        # Pillow inverts a min-is-white TIFF only at 8 bits. Only format 1 reads TIFFs with Pillow.
        x = white_level - x
    if (transparent_value := picture.info.get("transparency")) is None or x.dtype != np.uint16:
        return ArrayFrame(x)
    return ArrayFrame(np.dstack([x, np.uint16(white_level) * (x != transparent_value)]), alpha=True)


def _inner_size(found: tuple[int, ...], spec: ImageSpec) -> tuple[int, int]:
    """Return the size to resize an image to, before any padding."""
    if spec.fit == "crop":
        return spec.size
    scale = max(found[0] / spec.size[0], found[1] / spec.size[1])
    return max(1, round(found[0] / scale)), max(1, round(found[1] / scale))


def _padded(x: np.ndarray, spec: ImageSpec) -> np.ndarray:
    """Centre the image in `spec.size`, padding with its border's median or with transparency."""
    if x.shape[:2] == spec.size:
        return x
    border = np.sort(np.concatenate([x[0], x[-1], x[:, 0], x[:, -1]]), 0)
    fill = 0 if spec.alpha else border[len(border) // 2]
    canvas = np.full((*spec.size, x.shape[2]), fill, x.dtype)
    top, left = ((side - own) // 2 for side, own in zip(spec.size, x.shape, strict=False))
    canvas[top : top + x.shape[0], left : left + x.shape[1]] = x
    return canvas
