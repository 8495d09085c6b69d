"""Images that are arrays of numbers, of any type and with any number of channels."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from revgen.data.spec import ImageSpec

FLOAT_SLACK = 1e-3
FILL_ABOVE, CMIP_FILL = 1e35, 1e20
"""netCDF, GDAL and climate models write such numbers where a value is missing."""
LUMA = (0.299, 0.587, 0.114)


class UnfitError(ValueError):
    """An image cannot be given its set's form. The message is the cause."""


class Planes(NamedTuple):
    """An image (H, W, C), whose last channel may be its opacity."""

    array: np.ndarray
    alpha: bool = False

    @property
    def channels(self) -> int:
        """How many it has beside its alpha."""
        return self.array.shape[2] - self.alpha


def upright(array: np.ndarray, orientation: int | None) -> np.ndarray:
    """An image (H, W, C) that was stored with this EXIF orientation."""
    if orientation in (5, 6, 7, 8):
        array = array.swapaxes(0, 1)
    down = -1 if orientation in (3, 4, 7, 8) else 1
    return array[::down, :: -1 if orientation in (2, 3, 6, 7) else 1]


def converted(values: np.ndarray, spec: ImageSpec) -> np.ndarray:
    """Values in the form's type, with the meaning that they had.

    8 and 16 bits are two depths of a picture, and are scaled so that white stays white. Between
    other types, values stay as they are, except that floats from 0 to 1 may be read as 8 bits.

    Raises:
        UnfitError: If they are not finite, or the type cannot hold them.
    """
    own, dtype, is_float = values.dtype.name, spec.dtype, values.dtype.kind == "f"
    if is_float:
        _check_present(np.nan_to_num(values, posinf=np.inf) if spec.holes else values)
    if own == dtype:
        return values.astype(dtype, copy=False)
    if (own, dtype) == ("uint8", "uint16") and spec.widens:
        return values * np.uint16(257)
    if dtype == "uint8":
        white = 1 if is_float else spec.white_level or 2**16 - 1
        if values.min() >= -FLOAT_SLACK and values.max() <= white + FLOAT_SLACK:
            return np.rint(values.astype(np.float32) * np.float32(255 / white)).astype(np.uint8)
        raise UnfitError(
            f"its {own} values run from {values.min():g} to {values.max():g}, and only 0 to "
            f"{white} can be read as 8 bits"
        )
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
    is_held = not np.isinf(cast).any() if cast.dtype.kind == "f" else (cast == values).all()
    if own == "uint8" or not is_held:  # An 8-bit picture beside measurements is a preview.
        raise UnfitError(f"it holds {own}, and the set holds {dtype}")
    return cast


def _check_present(values: np.ndarray) -> None:
    if not np.isfinite(greatest := abs(values).max()):
        raise UnfitError("it holds NaN or infinite values; fill them in, as numpy.nan_to_num does")
    if float(greatest) > FILL_ABOVE or math.isclose(greatest, CMIP_FILL, rel_tol=1e-7):
        raise UnfitError(f"it holds {greatest:g}, which stands for missing data; fill those in")


def centre_box(
    found: tuple[int, int], size: tuple[int, int]
) -> tuple[float, tuple[float, float, float, float]]:
    """The largest central box with the proportions of `size`, and how many times larger it is."""
    scale = min(found[0] / size[0], found[1] / size[1])
    top, left = (max(0, own - scale * side) / 2 for own, side in zip(found, size, strict=True))
    return scale, (left, top, found[1] - left, found[0] - top)


def prepare_planes(planes: Planes, spec: ImageSpec) -> np.ndarray:
    """An image that has the form's type, brought to its channels and size, as (H, W, C)."""
    x = planes.array
    if not planes.alpha and x.shape[2] == spec.channels:
        return _fitted(x, spec.size)
    if not spec.is_picture or planes.channels not in (1, 3):
        raise UnfitError(f"it has {planes.channels} channels, and the set has {spec.channels}")
    white = np.iinfo(x.dtype).max if planes.alpha or spec.alpha else 0
    colour = x[..., : planes.channels].astype(np.float64)
    if spec.channels == 1 and planes.channels == 3:
        colour = (colour @ LUMA)[..., None]
    cover = x[..., -1:] / white if planes.alpha else np.ones_like(colour[..., :1])
    colour, cover = _fitted(colour * cover, spec.size), _fitted(cover, spec.size)
    colour = np.broadcast_to(colour, (*spec.size, min(3, spec.channels)))
    if spec.alpha:
        return _rounded(np.dstack([colour / np.maximum(cover, 1e-12), white * cover]), x.dtype)
    return _rounded(colour + white * (1 - cover), x.dtype)


def _fitted(x: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Scaled to cover the size, and cropped. The filters only average, so no value is invented."""
    scale, box = centre_box((x.shape[0], x.shape[1]), size)
    if scale == 1:
        return x[int(box[1]) : int(box[1]) + size[0], int(box[0]) : int(box[0]) + size[1]]
    kernel = Image.Resampling.BOX if scale.is_integer() else Image.Resampling.BILINEAR

    def resized(plane: np.ndarray) -> np.ndarray:
        low = float(plane.min())  # Pillow has only float32, whose digits an offset would use up.
        picture = Image.fromarray(np.subtract(plane, low, dtype=np.float64).astype(np.float32))
        return np.asarray(picture.resize(size[::-1], kernel, box), np.float64) + low

    return _rounded(np.dstack([resized(plane) for plane in np.moveaxis(x, 2, 0)]), x.dtype)


def _rounded(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind != "f":
        x = np.rint(x).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return x.astype(dtype)
