"""Converts between a user's images, of any dtype, and the normalised states that are diffused."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from revgen.errors import RevgenError
from revgen.images.autoencoder import Autoencoder
from revgen.values import Values, clip_outliers

MEASURED_ENTRIES = 2**22
"""About how many values of the data are sampled to compute its statistics."""


@dataclasses.dataclass(frozen=True)
class Space:
    """The mapping between images and states: state = (pixels or latents - offset) / scale.

    Attributes:
        shape: The shape (C, H, W) of the states.
        values: The dtype, offset and scale of the pixels, or of the latents.
        autoencoder: The autoencoder that makes the latents, if there is one.
    """

    shape: tuple[int, ...]
    values: Values = dataclasses.field(default_factory=Values)
    autoencoder: Autoencoder | None = None

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The shape (C, H, W) of the images."""
        if self.autoencoder is None:
            return self.shape
        return self.autoencoder.channels, *(self.autoencoder.factor * n for n in self.shape[1:])

    @property
    def image_values(self) -> Values:
        """The dtype, offset and scale of the images. An autoencoder's images are 8-bit."""
        return self.values if self.autoencoder is None else Values()

    def scale(self, device: torch.device) -> Tensor:
        """The size of one unit of the states in the data's units, (C or 1, 1, 1) in float64."""
        return _offset_and_scale(self.values, device)[1]

    def bins(self, like: Tensor) -> Tensor | float:
        """The width of one integer's bin in units of the states, or 0 for float data."""
        return self.scale(like.device).reciprocal().to(like) if self.values.is_integer else 0.0

    def checked(self, images: Any, name: str = "Images", any_size: bool = False) -> Tensor:
        """Validate the shape and dtype of a user's images, and return a tensor (N, C, H, W).

        Other float dtypes are converted. So are other integer dtypes, except from or to uint8.
        """
        try:
            images = images.detach() if isinstance(images, Tensor) else np.array(images)
        except ValueError:
            raise RevgenError(f"{name} must all have one size. Give them one at a time.") from None
        shape, dtype = self.image_shape, self.image_values.dtype
        actual = str(images.dtype).removeprefix("torch.")
        is_alike = ("int" if self.image_values.is_integer else "float") in actual
        is_typed = actual == dtype or (is_alike and "uint8" not in (actual, dtype))
        axes = 1 if any_size and images.ndim == 4 else 3
        if not is_typed or images.shape[1:][:axes] != shape[:axes] or images.ndim != 4:
            wanted = f"({shape[0]}, H, W)" if any_size else shape
            raise RevgenError(
                f"{name} must be {dtype} with the shape {wanted}, but these are {images.dtype} "
                f"with the shape {tuple(images.shape[1:])}. Use revgen.read_images(like=model)."
            )
        found = torch.as_tensor(images).to(getattr(torch, dtype))
        if (
            actual != dtype
            and "int" in actual
            and not found.long().equal(torch.as_tensor(images).long())
        ):
            raise RevgenError(f"{name} hold values beyond the range of the model's {dtype}.")
        return found

    def states(self, images: Any, like: Tensor) -> Tensor:
        """Convert images to states, with the dtype and device of `like`."""
        images = self.checked(images)
        if self.autoencoder is not None:
            images = self.autoencoder.encode(images, like.device)
        offset, scale = _offset_and_scale(self.values, like.device).to(self._working_dtype(like))
        return ((images.to(like.device).to(offset) - offset) / scale).to(like)

    def in_data_units(self, x: Tensor) -> Tensor:
        """Undo the normalisation, which gives floats in the units of the pixels or the latents."""
        offset, scale = _offset_and_scale(self.values, x.device).to(self._working_dtype(x))
        return offset.addcmul(x.to(offset), scale)

    def images(self, x: Tensor) -> Tensor:
        """Convert states to images on the same device, clipping only to the dtype's range."""
        found = self.in_data_units(x)
        return (
            typed(found, self.values)
            if self.autoencoder is None
            else self.autoencoder.decode(found)
        )

    def _working_dtype(self, x: Tensor) -> torch.dtype:
        """Use float64 for unbounded data, whose offset may be far larger than their scale."""
        return x.dtype if self.values.is_bounded else torch.float64


def statistics_of(
    images: Any, seed: int, alpha: bool, paired_with: Any = None
) -> tuple[Space, Tensor]:
    """Fit a `Space` to images (N, C, H, W), and return it with the states of a random sample.

    Unless the images are 8-bit or RGBA, outliers in the sample are clipped, as they would spoil
    statistics. For the inputs of pairs, pass the targets as `paired_with`, so that the same rows
    are sampled.
    """
    shape = (images if paired_with is None else paired_with).shape
    if len(images.shape) != 4 or (len(images), *images.shape[2:]) != (shape[0], *shape[2:]):
        raise RevgenError(
            f"Images must have the shape (N, C, H, W), and their inputs the same N, H and W, not "
            f"{tuple(images.shape)}. Use revgen.read_images."
        )
    count = min(len(images), max(16, MEASURED_ENTRIES // math.prod(shape[1:])))
    sample = images[np.sort(np.random.default_rng(seed).choice(len(images), count, replace=False))]
    sample = sample.numpy(force=True) if isinstance(sample, Tensor) else np.asarray(sample)
    if sample.dtype.kind not in "iuf" or not np.isfinite(sample).all():
        raise RevgenError(f"Images must be finite numbers, and these {sample.dtype} are not.")
    values = Values.of(sample, alpha)
    states = values.rescaled(sample if values.is_bounded else clip_outliers(sample))
    return Space(tuple(images.shape[1:]), values), torch.tensor(states, dtype=torch.float32)


def typed(x: Tensor, values: Values) -> Tensor:
    """Round and clip floats in the data's units to the data's dtype."""
    dtype = getattr(torch, values.dtype)
    limits: Any = (torch.iinfo if values.is_integer else torch.finfo)(dtype)
    return (
        (x.round() if values.is_integer else x)
        .clamp(float(limits.min), float(limits.max))
        .to(dtype)
    )


@functools.lru_cache(maxsize=16)
def _offset_and_scale(values: Values, device: torch.device) -> Tensor:
    """Cache both on the device, since each copy to a GPU would wait for its queued work."""
    with torch.inference_mode(False):
        both = torch.tensor([values.offset, values.scale], dtype=torch.float64, device="cpu")
        return both[..., None, None].to(device)
