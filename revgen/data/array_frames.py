"""Converting and resizing images that are arrays, of any dtype and any number of channels."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from revgen.data.spec import ImageSpec

FLOAT_TOLERANCE = 1e-3
FILL_ABOVE, CMIP_FILL = 1e35, 1e20
"""netCDF, GDAL and climate models mark missing values with numbers like these."""
LUMA = (0.299, 0.587, 0.114)


class UnusableImageError(ValueError):
    """An image cannot be converted to its set's spec. The message gives the reason."""


class ArrayFrame(NamedTuple):
    """An image (H, W, C). If `alpha` is true, its last channel is opacity."""

    array: np.ndarray
    alpha: bool = False

    @property
    def channels(self) -> int:
        """The number of channels, not counting alpha."""
        return self.array.shape[2] - self.alpha


def upright(array: np.ndarray, orientation: int | None) -> np.ndarray:
    """Apply an EXIF orientation to an image (H, W, C)."""
    if orientation in (5, 6, 7, 8):
        array = array.swapaxes(0, 1)
    down = -1 if orientation in (3, 4, 7, 8) else 1
    return array[::down, :: -1 if orientation in (2, 3, 6, 7) else 1]


def to_dtype(values: np.ndarray, spec: ImageSpec) -> np.ndarray:
    """Convert values to `spec.dtype`, preserving their meaning.

    Between uint8 and uint16 the values are rescaled, so that white stays white. Floats from 0 to 1
    are rescaled to uint8 likewise. Any other conversion keeps the values as they are.

    Raises:
        UnusableImageError: If a value is missing or not finite, or the dtype cannot represent it.
    """
    own, dtype, is_float = values.dtype.name, spec.dtype, values.dtype.kind == "f"
    if is_float:
        _refuse_missing(np.nan_to_num(values, posinf=np.inf) if spec.allows_nan else values)
    if own == dtype:
        return values.astype(dtype, copy=False)
    if (own, dtype) == ("uint8", "uint16") and spec.promotes_8_bit:
        return values * np.uint16(257)
    if dtype == "uint8":
        peak = 1 if is_float else spec.white_level or 2**16 - 1
        if values.min() >= -FLOAT_TOLERANCE and values.max() <= peak + FLOAT_TOLERANCE:
            return np.rint(values.astype(np.float32) * np.float32(255 / peak)).astype(np.uint8)
        raise UnusableImageError(
            f"its {own} values run from {values.min():g} to {values.max():g}, and only 0 to "
            f"{peak} can be read as 8 bits"
        )
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
    is_kept = not np.isinf(cast).any() if cast.dtype.kind == "f" else (cast == values).all()
    # An 8-bit picture among measurements is most likely a preview, so it is not converted.
    if own == "uint8" or not is_kept:
        raise UnusableImageError(f"it holds {own}, and the set holds {dtype}")
    return cast


def _refuse_missing(values: np.ndarray) -> None:
    if not np.isfinite(greatest := abs(values).max()):
        raise UnusableImageError(
            "it holds NaN or infinite values; fill them in, as numpy.nan_to_num does"
        )
    if float(greatest) > FILL_ABOVE or math.isclose(greatest, CMIP_FILL, rel_tol=1e-7):
        raise UnusableImageError(
            f"it holds {greatest:g}, which stands for missing data; fill those in"
        )


def centre_box(
    original: tuple[int, int], size: tuple[int, int]
) -> tuple[float, tuple[float, float, float, float]]:
    """Find the largest centred box with the aspect ratio of `size`. Sizes are (height, width).

    Returns:
        The box's scale relative to `size`, and its (left, top, right, bottom).
    """
    scale = min(original[0] / size[0], original[1] / size[1])
    top, left = (max(0, own - scale * side) / 2 for own, side in zip(original, size, strict=True))
    return scale, (left, top, original[1] - left, original[0] - top)


def prepare_array(frame: ArrayFrame, spec: ImageSpec) -> np.ndarray:
    """Bring a frame that already has `spec.dtype` to the spec's channels and size, as (H, W, C).

    Colour is premultiplied by alpha for resizing, and composited on white unless the spec is RGBA.
    """
    x = frame.array
    if not frame.alpha and x.shape[2] == spec.channels:
        return _fitted(x, spec.size)
    if not spec.is_picture or frame.channels not in (1, 3):
        raise UnusableImageError(
            f"it has {frame.channels} channels, and the set has {spec.channels}"
        )
    peak = np.iinfo(x.dtype).max if frame.alpha or spec.alpha else 0
    colour = x[..., : frame.channels].astype(np.float64)
    if spec.channels == 1 and frame.channels == 3:
        colour = (colour @ LUMA)[..., None]
    opacity = x[..., -1:] / peak if frame.alpha else np.ones_like(colour[..., :1])
    colour, opacity = _fitted(colour * opacity, spec.size), _fitted(opacity, spec.size)
    colour = np.broadcast_to(colour, (*spec.size, min(3, spec.channels)))
    if spec.alpha:
        return _rounded(np.dstack([colour / np.maximum(opacity, 1e-12), peak * opacity]), x.dtype)
    return _rounded(colour + peak * (1 - opacity), x.dtype)


def _fitted(x: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Scale to cover `size`, and crop. The filters only average, so values never overshoot."""
    scale, box = centre_box((x.shape[0], x.shape[1]), size)
    if scale == 1:
        return x[int(box[1]) : int(box[1]) + size[0], int(box[0]) : int(box[0]) + size[1]]
    kernel = Image.Resampling.BOX if scale.is_integer() else Image.Resampling.BILINEAR

    def resized(plane: np.ndarray) -> np.ndarray:
        low = float(plane.min())  # Pillow resizes in float32, so remove the offset to keep digits.
        picture = Image.fromarray(np.subtract(plane, low, dtype=np.float64).astype(np.float32))
        return np.asarray(picture.resize(size[::-1], kernel, box), np.float64) + low

    return _rounded(np.dstack([resized(plane) for plane in np.moveaxis(x, 2, 0)]), x.dtype)


def _rounded(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind != "f":
        x = np.rint(x).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return x.astype(dtype)
