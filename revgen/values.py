"""The dtype and units of a data set's pixels, and how a model normalises them."""

import dataclasses
from typing import Any

import numpy as np

MAX_CHANNELS = 256
OUTLIER_FRACTION = 0.002
"""This fraction of each channel's values is clipped at each end before statistics are taken."""
TARGET_STD = 0.5
"""The standard deviation that measurements are normalised to, about that of photos in [-1, 1]."""
DISPLAY_RANGE = 1.25
"""For display, normalised measurements from minus this to plus this run from black to white."""


@dataclasses.dataclass(frozen=True)
class Values:
    """The dtype and the normalisation of pixel values. A model works on (value - offset) / scale.

    Attributes:
        dtype: The name of the NumPy dtype.
        offset, scale: One per channel, or one for all channels, in the data's own units.
        alpha: Whether the four channels are RGBA.
    """

    dtype: str = "uint8"
    offset: tuple[float, ...] = (127.5,)
    scale: tuple[float, ...] = (127.5,)
    alpha: bool = False

    def __post_init__(self) -> None:
        for name in "offset", "scale":  # JSON gives lists, which are not hashable.
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        if np.dtype(self.dtype).kind not in "iuf" or not min(self.scale) > 0:
            raise ValueError(f"{self} needs a numeric dtype and positive scales")

    @classmethod
    def of(cls, sample: np.ndarray, alpha: bool = False) -> "Values":
        """Choose the normalisation from a sample (N, C, H, W) of the data.

        For 8-bit and RGBA data, the dtype's range maps to [-1, 1]. Other data is standardised per
        channel, with outliers clipped.
        """
        dtype = sample.dtype.name
        if dtype == "uint8" or alpha:
            middle = (np.iinfo(dtype).max / 2,)
            return cls(dtype, middle, middle, alpha)
        x = sample.astype(np.float64)
        clipped = clip_outliers(x)
        offset, std = clipped.mean((0, 2, 3)), clipped.std((0, 2, 3))
        # Fall back if a channel is constant after clipping, and again if it was so before.
        std = np.where(np.ptp(clipped, axis=(0, 2, 3)) > 0, std, x.std((0, 2, 3)))
        fallback = 1 if sample.dtype.kind in "iu" else np.maximum(1, abs(offset)) / 1000
        scale = np.where(np.ptp(x, axis=(0, 2, 3)) > 0, std / TARGET_STD, fallback)
        return cls(dtype, tuple(offset), tuple(scale))

    @property
    def is_integer(self) -> bool:
        """Whether the values are integers."""
        return np.dtype(self.dtype).kind in "iu"

    @property
    def is_bounded(self) -> bool:
        """Whether the dtype's range runs from black to white, and so is normalised to [-1, 1]."""
        return self.dtype == "uint8" or self.alpha

    def describe(self) -> dict[str, Any]:
        """Return the fields as a dict that JSON stores unchanged."""
        return dataclasses.asdict(self) | {"offset": list(self.offset), "scale": list(self.scale)}

    def rescaled(self, images: Any) -> np.ndarray:
        """Normalise images (..., C, H, W) as a model does, in float64."""
        offset, scale = (np.reshape(x, (-1, 1, 1)) for x in (self.offset, self.scale))
        return (np.asarray(images) - offset) / scale

    def to_display(self, images: Any) -> np.ndarray:
        """Convert images (..., C, H, W) to uint8 for display."""
        if self.dtype == "uint8":
            return np.asarray(images)
        x = self.rescaled(images) / (1 if self.is_bounded else DISPLAY_RANGE)
        return np.rint(127.5 * (x.clip(-1, 1) + 1)).astype(np.uint8)

    def summary(self, channels: int) -> str:
        """Describe the kind of image for a message, such as "colour" or "5-channel float32"."""
        names = {1: "grey", 3: "colour"} if self.dtype == "uint8" else {}
        kind = "RGBA" if self.alpha else names.get(channels, f"{channels}-channel")
        return kind if self.dtype == "uint8" else f"{kind} {self.dtype}"


def clip_outliers(sample: np.ndarray) -> np.ndarray:
    """Clip the most extreme values of each channel, such as hot pixels, in images (N, C, H, W)."""
    values = np.moveaxis(sample, 1, 0).reshape(sample.shape[1], -1)
    count = values.shape[1]
    ends = min(max(1, int(OUTLIER_FRACTION * count)), (count - 1) // 2)
    ranks = [ends, count - 1 - ends]
    low, high = np.partition(values, ranks)[:, ranks].T[..., None, None]
    return sample.clip(low, high)
