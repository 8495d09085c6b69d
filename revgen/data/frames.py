"""One image of any origin, a Pillow picture or an array, on its way into a set's form."""

import contextlib
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from revgen.data.array_frames import Planes, UnfitError, converted, prepare_planes
from revgen.data.pillow_frames import prepare_picture, turn_upright
from revgen.data.prepared import with_channels
from revgen.data.spec import OWN_SIZE, Header, ImageSpec, as_key

MAX_PIXELS = 120_000_000
TOO_LARGE = f"more than the limit of {MAX_PIXELS:,} pixels; save it smaller"

Frame = Image.Image | Planes


def header(frame: Frame) -> Header:
    """What the image is like. An 8-bit picture is decoded only if it has transparency."""
    if isinstance(frame, Image.Image) and _is_deep(frame):
        frame = _as_planes(frame)
    if isinstance(frame, Planes):
        x = frame.array
        uses_alpha = frame.alpha and x[..., -1].min() < np.iinfo(x.dtype).max
        return Header(x.shape[0], x.shape[1], frame.channels, x.dtype.name, bool(uses_alpha))
    size = size_of(frame)
    uses_alpha = frame.has_transparency_data and np.array(frame.convert("RGBA"))[..., 3].min() < 255
    return Header(*size, 1 if frame.mode[0] in "1L" else 3, "uint8", bool(uses_alpha))


def size_of(frame: Frame) -> tuple[int, int]:
    """(height, width), once it is upright."""
    if isinstance(frame, Planes):
        return frame.array.shape[0], frame.array.shape[1]
    # Pillow gives a TIFF's size upright already.
    is_sideways = frame.format != "TIFF" and orientation(frame) in (5, 6, 7, 8)
    return frame.size if is_sideways else frame.size[::-1]


def tiles(image: np.ndarray, size: tuple[int, int]) -> list[np.ndarray]:
    """Pieces of this size that cover an image (C, H, W), and overlap no more than they must."""
    if image.shape[1] < size[0] or image.shape[2] < size[1]:
        raise UnfitError(f"it is smaller than the tiles, of data.size={as_key(size)}")
    tops, lefts = (
        np.linspace(0, own - side, -(-own // side)).astype(int)
        for own, side in zip(image.shape[1:], size, strict=True)
    )
    return [image[:, y : y + size[0], x : x + size[1]] for y in tops for x in lefts]


def orientation(picture: Image.Image) -> int | None:
    """The picture's EXIF orientation, unless its tags are missing or damaged."""
    with contextlib.suppress(Exception):
        # PNG's own method would decode the whole file.
        return Image.Image.getexif(picture).get(ExifTags.Base.Orientation)
    return None


def upright_copy(picture: Any) -> Image.Image:
    """The picture as a person sees it, with the given one left as it is."""
    turn_upright(copy := picture.copy())
    return copy


def as_picture(frame: Frame) -> Image.Image | None:
    """The image as a Pillow picture, if it is one or is 8-bit grey or colour."""
    if isinstance(frame, Image.Image):
        return frame
    if frame.array.dtype != np.uint8 or frame.channels not in (1, 3):
        return None
    return Image.fromarray(frame.array[..., 0] if frame.array.shape[2] == 1 else frame.array)


def dtype_of(frame: Frame) -> str:
    """The name of the type that the image is stored in."""
    return header(frame).dtype if isinstance(frame, Planes) or _is_deep(frame) else "uint8"


def prepare(frame: Frame, spec: ImageSpec) -> np.ndarray:
    """The image (C, H, W) in this form. A picture is turned upright in place.

    Raises:
        UnfitError: If it cannot be given that form.
    """
    profile = frame.info.get("icc_profile") if isinstance(frame, Image.Image) else None
    if isinstance(frame, Image.Image) and _is_deep(frame):
        frame = _as_planes(frame, spec.white_level or 2**16 - 1)
    if isinstance(frame, Planes):
        if frame.array.shape[0] * frame.array.shape[1] > MAX_PIXELS:
            raise UnfitError(f"it has {TOO_LARGE}")
        frame = frame._replace(array=converted(frame.array, spec))
        frame = (spec.is_picture and as_picture(frame)) or frame

    if isinstance(frame, Image.Image):
        turn_upright(frame)
    own = frame.array.shape[:2] if isinstance(frame, Planes) else frame.size[::-1]
    if spec.size == OWN_SIZE or spec.fit == "tiles":
        zoomed: Any = tuple(max(1, round(side * spec.zoom)) for side in own)
        spec = spec._replace(size=zoomed, fit="crop")
    if isinstance(frame, Planes):
        x = prepare_planes(frame, spec._replace(size=_inner_size(own, spec)))
    elif spec.is_picture:
        x = prepare_picture(frame, _inner_size(own, spec), profile, spec.alpha)
        x = with_channels(x.transpose(2, 0, 1), spec.channels).transpose(1, 2, 0)
        x = converted(x, spec)
    else:
        raise UnfitError(f"it is a picture, and the set has {spec.channels} channels")
    if spec.alpha:
        x = x * (x[..., 3:] > 0)  # What lies under clear pixels is never seen, so is not learned.
    return np.ascontiguousarray(_padded(x, spec).transpose(2, 0, 1))


def _is_deep(picture: Image.Image) -> bool:
    return picture.mode[0] in "IF"


def _as_planes(picture: Image.Image, white: int = 2**16 - 1) -> Planes:
    """A grey picture of more than 8 bits."""
    turn_upright(picture)
    x = np.atleast_3d(np.asarray(picture))
    if picture.format == "PPM" and picture.mode == "I":  # Pillow widens its 16 bits to 32.
        x = x.astype(np.uint16)
    if getattr(picture, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
        x = white - x  # Pillow inverts only 8 bits. Only runs of format 1 read a TIFF this way.
    if (clear := picture.info.get("transparency")) is None or x.dtype != np.uint16:
        return Planes(x)
    return Planes(np.dstack([x, np.uint16(white) * (x != clear)]), alpha=True)


def _inner_size(found: tuple[int, ...], spec: ImageSpec) -> tuple[int, int]:
    """The part of the form's size that the image fills."""
    if spec.fit == "crop":
        return spec.size
    scale = max(found[0] / spec.size[0], found[1] / spec.size[1])
    return max(1, round(found[0] / scale)), max(1, round(found[1] / scale))


def _padded(x: np.ndarray, spec: ImageSpec) -> np.ndarray:
    """The image in the middle of the form's size, on clear pixels or on its own border's colour."""
    if x.shape[:2] == spec.size:
        return x
    border = np.sort(np.concatenate([x[0], x[-1], x[:, 0], x[:, -1]]), 0)
    whole = np.full(
        (*spec.size, x.shape[2]), 0 if spec.alpha else border[len(border) // 2], x.dtype
    )
    top, left = ((side - own) // 2 for side, own in zip(spec.size, x.shape, strict=False))
    whole[top : top + x.shape[0], left : left + x.shape[1]] = x
    return whole
