"""The way between a user's images and the states that a model works on."""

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
"""How much of the data its statistics are taken from."""


@dataclasses.dataclass(frozen=True)
class Space:
    """States are pixels, or an autoencoder's latents, less an offset and over a scale.

    Attributes:
        shape: (C, H, W) of the states.
        values: Those of the pixels, or of the latents.
    """

    shape: tuple[int, ...]
    values: Values = dataclasses.field(default_factory=Values)
    autoencoder: Autoencoder | None = None

    @property
    def image_shape(self) -> tuple[int, ...]:
        """(C, H, W) of the images."""
        if self.autoencoder is None:
            return self.shape
        return self.autoencoder.channels, *(self.autoencoder.factor * n for n in self.shape[1:])

    @property
    def image_values(self) -> Values:
        """What the numbers in the images are."""
        return self.values if self.autoencoder is None else Values()

    def scale(self, device: torch.device) -> Tensor:
        """The data's units in one unit of the states, (C or 1, 1, 1) in float64."""
        return _offset_and_scale(self.values, device)[1]

    def bins(self, like: Tensor) -> Tensor | float:
        """The step between the states of two neighbouring integers. Floats have none."""
        return self.scale(like.device).reciprocal().to(like) if self.values.is_integer else 0.0

    def checked(self, images: Any, name: str = "Images", any_size: bool = False) -> Tensor:
        """A user's images as a tensor (N, C, H, W), if they have this space's shape and type.

        Other integers are converted, except from or to uint8, and so are other floats.
        """
        try:
            images = images.detach() if isinstance(images, Tensor) else np.array(images)
        except ValueError:
            raise RevgenError(f"{name} must all have one size. Give them one at a time.") from None
        shape, dtype = self.image_shape, self.image_values.dtype
        own = str(images.dtype).removeprefix("torch.")
        is_alike = ("int" if self.image_values.is_integer else "float") in own
        is_typed = own == dtype or (is_alike and "uint8" not in (own, dtype))
        axes = 1 if any_size and images.ndim == 4 else 3
        if not is_typed or images.shape[1:][:axes] != shape[:axes] or images.ndim != 4:
            wanted = f"({shape[0]}, H, W)" if any_size else shape
            raise RevgenError(
                f"{name} must be {dtype} with the shape {wanted}, but these are {images.dtype} "
                f"with the shape {tuple(images.shape[1:])}. Use revgen.read_images(like=model)."
            )
        found = torch.as_tensor(images).to(getattr(torch, dtype))
        if own != dtype and "int" in own and not found.long().equal(torch.as_tensor(images).long()):
            raise RevgenError(f"{name} hold values beyond the range of the model's {dtype}.")
        return found

    def states(self, images: Any, like: Tensor) -> Tensor:
        """The states of images, in the type of `like` and on its device."""
        images = self.checked(images)
        if self.autoencoder is not None:
            images = self.autoencoder.encode(images, like.device)
        offset, scale = _offset_and_scale(self.values, like.device).to(self._exact(like))
        return ((images.to(like.device).to(offset) - offset) / scale).to(like)

    def in_data_units(self, x: Tensor) -> Tensor:
        """States as floats in the units of the pixels, or of the autoencoder's latents."""
        offset, scale = _offset_and_scale(self.values, x.device).to(self._exact(x))
        return offset.addcmul(x.to(offset), scale)

    def images(self, x: Tensor) -> Tensor:
        """The nearest images to states, on their device. Only the limits of the type clip them."""
        found = self.in_data_units(x)
        return (
            typed(found, self.values)
            if self.autoencoder is None
            else self.autoencoder.decode(found)
        )

    def _exact(self, x: Tensor) -> torch.dtype:
        """An offset may be far larger than its scale, and would use up the digits of float32."""
        return x.dtype if self.values.is_bounded else torch.float64


def statistics_of(images: Any, seed: int, alpha: bool, like: Any = None) -> tuple[Space, Tensor]:
    """The space that suits images (N, C, H, W), and the states of a sample of them.

    Measurements lose their extremes, which would spoil any statistic. Images that are paired with
    those of `like` give the same rows as those do.
    """
    shape = (images if like is None else like).shape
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
    """Floats in the data's units, as the nearest numbers of the data's type."""
    dtype = getattr(torch, values.dtype)
    limits: Any = (torch.iinfo if values.is_integer else torch.finfo)(dtype)
    return (
        (x.round() if values.is_integer else x)
        .clamp(float(limits.min), float(limits.max))
        .to(dtype)
    )


@functools.lru_cache(maxsize=16)
def _offset_and_scale(values: Values, device: torch.device) -> Tensor:
    """They are kept on the device, since a copy to a GPU would wait for its work."""
    with torch.inference_mode(False):
        both = torch.tensor([values.offset, values.scale], dtype=torch.float64, device="cpu")
        return both[..., None, None].to(device)
