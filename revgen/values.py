"""The type and the units of a set's pixels, and how a model rescales them."""

import dataclasses
from typing import Any

import numpy as np

MAX_CHANNELS = 256
TRIMMED_SHARE = 0.002
"""The share of each channel's values, at either end, that its statistics leave out."""
SPREAD = 0.5
"""The standard deviation of rescaled measurements, which is about that of rescaled photographs."""
SHOWN_REACH = 1.25
"""Measurements are shown from black to white over this many scales either side of their offset."""


@dataclasses.dataclass(frozen=True)
class Values:
    """What the numbers in an image are. A model works on (value - offset) / scale.

    Attributes:
        dtype: The name of their NumPy type.
        offset, scale: For each channel, or one for all channels, in the data's own units.
        alpha: Whether the four channels are red, green, blue and opacity.
    """

    dtype: str = "uint8"
    offset: tuple[float, ...] = (127.5,)
    scale: tuple[float, ...] = (127.5,)
    alpha: bool = False

    def __post_init__(self) -> None:
        for name in "offset", "scale":  # JSON has lists, which cannot be hashed.
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        if np.dtype(self.dtype).kind not in "iuf" or not min(self.scale) > 0:
            raise ValueError(f"{self} describes no numbers")

    @classmethod
    def of(cls, sample: np.ndarray, alpha: bool = False) -> "Values":
        """Those that suit a sample (N, C, H, W) of the data."""
        dtype = sample.dtype.name
        if dtype == "uint8" or alpha:
            middle = (np.iinfo(dtype).max / 2,)
            return cls(dtype, middle, middle, alpha)
        whole = sample.astype(np.float64)
        most = clip_outliers(whole)
        offset, spread = most.mean((0, 2, 3)), most.std((0, 2, 3))
        # A channel may be constant but for rare events, or constant altogether.
        spread = np.where(np.ptp(most, axis=(0, 2, 3)) > 0, spread, whole.std((0, 2, 3)))
        least = 1 if sample.dtype.kind in "iu" else np.maximum(1, abs(offset)) / 1000
        scale = np.where(np.ptp(whole, axis=(0, 2, 3)) > 0, spread / SPREAD, least)
        return cls(dtype, tuple(offset), tuple(scale))

    @property
    def is_integer(self) -> bool:
        """Whether the values lie on a grid, of step 1."""
        return np.dtype(self.dtype).kind in "iu"

    @property
    def is_bounded(self) -> bool:
        """Whether the type's range runs from black to white, which are rescaled to -1 and 1."""
        return self.dtype == "uint8" or self.alpha

    def describe(self) -> dict[str, Any]:
        """The fields, as JSON would give them back."""
        return dataclasses.asdict(self) | {"offset": list(self.offset), "scale": list(self.scale)}

    def rescaled(self, images: Any) -> np.ndarray:
        """Images (..., C, H, W) as a model sees them, in float64."""
        offset, scale = (np.reshape(x, (-1, 1, 1)) for x in (self.offset, self.scale))
        return (np.asarray(images) - offset) / scale

    def to_display(self, images: Any) -> np.ndarray:
        """Images (..., C, H, W) as uint8 levels to look at."""
        if self.dtype == "uint8":
            return np.asarray(images)
        x = self.rescaled(images) / (1 if self.is_bounded else SHOWN_REACH)
        return np.rint(127.5 * (x.clip(-1, 1) + 1)).astype(np.uint8)

    def summary(self, channels: int) -> str:
        """A few words on the kind of image, such as "colour" or "5-channel float32"."""
        names = {1: "grey", 3: "colour"} if self.dtype == "uint8" else {}
        kind = "RGBA" if self.alpha else names.get(channels, f"{channels}-channel")
        return kind if self.dtype == "uint8" else f"{kind} {self.dtype}"


def clip_outliers(sample: np.ndarray) -> np.ndarray:
    """Images (N, C, H, W) with the extremes of each channel, such as hot pixels, clipped off."""
    values = np.moveaxis(sample, 1, 0).reshape(sample.shape[1], -1)
    count = values.shape[1]
    ends = min(max(1, int(TRIMMED_SHARE * count)), (count - 1) // 2)
    places = [ends, count - 1 - ends]
    low, high = np.partition(values, places)[:, places].T[..., None, None]
    return sample.clip(low, high)
