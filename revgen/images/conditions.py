"""Validates the conditions that a user gives: labels, paired inputs, masks and small images.

`UserConditions` holds them in the data's units. It converts each batch to the `Condition` that a
network takes, and afterwards makes the generated images agree exactly with what was known.
"""

import dataclasses
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from revgen.core import noise
from revgen.errors import RevgenError, class_index
from revgen.images.masks import block_means, enlarged
from revgen.images.space import typed
from revgen.networks.interface import NOTHING_KNOWN, Condition
from revgen.values import Values

if TYPE_CHECKING:
    from revgen.images.model import ImageModel

KEYS = ("label", "given", "known", "mask", "small")
FACTORS = (2, 4, 8)


@dataclasses.dataclass(frozen=True)
class UserConditions:
    """Conditions on the CPU, in the data's units. Image i uses row i modulo the number of rows.

    Attributes:
        labels: Class indices, or None for no class.
        given: The input images, for a model of pairs.
        known, missing: As in `Condition`, but at the size of the images even for a latent model.
    """

    model: "ImageModel"
    labels: Tensor | None = None
    given: Tensor | None = None
    known: Tensor | None = None
    missing: Tensor | None = None

    @classmethod
    def of(
        cls,
        model: "ImageModel",
        count: int | None = None,
        label: Any = None,
        given: Any = None,
        known: Any = None,
        mask: Any = None,
        small: Any = None,
    ) -> "UserConditions":
        """Validate a user's keyword arguments. With `count`, each must have 1 or `count` rows."""
        missing, size = None, model.shape[1:]
        if (known is None) != (mask is None) or (small is not None and known is not None):
            raise RevgenError("Give either known and mask together, or small.")
        if mask is not None:
            known = model.space.checked(known, "known").cpu()
            missing = NOTHING_KNOWN * as_mask(mask, size).to(torch.uint8)
        elif small is not None:
            small = model.space.checked(small, "small", any_size=True).cpu()
            if (factor := factor_of(small.shape[2:], size)) is None:
                raise RevgenError(
                    f"small must be a half, a quarter or an eighth of {size} pixels, not "
                    f"{tuple(small.shape[2:])}. For other sizes, use revgen.upscale."
                )
            known, missing = known_from_small(small, factor, size)
        found = cls(model, labels_of(label, model.classes), paired(model, given), known, missing)
        found.check_rows(count, "known" if small is None else "small")
        return found

    def check_rows(self, count: int | None, name_of_known: str = "known") -> None:
        """Raise an error if a condition is empty, or has neither one row nor `count` rows."""
        named = {"label": self.labels, "given": self.given, name_of_known: self.known}
        for name, rows in (named | {"mask": self.missing}).items():
            if rows is not None and (len(rows) == 0 or (count and len(rows) not in (1, count))):
                raise RevgenError(
                    f"{name} has {len(rows)} rows, for {count or 'the'} images. Give one for all, "
                    "or one for each."
                )

    def rows(self, indices: Any) -> "UserConditions":
        """Select the conditions of the images with these indices, with one row for each."""
        fields = {name: x.numpy(force=True) for name, x in vars(self).items() if torch.is_tensor(x)}
        cut: Any = {k: torch.from_numpy(x[np.asarray(indices) % len(x)]) for k, x in fields.items()}
        return dataclasses.replace(self, **cut)

    def on_device(self, n: int) -> Condition:
        """Convert the result of `rows` for n images to the network's `Condition`."""
        model, like = self.model, self.model.like
        label = torch.full((n,), -1, device=model.device)
        condition = Condition(
            label if self.labels is None else self.labels.to(label, non_blocking=True)
        )
        if self.given is not None and model.given_space is not None:
            condition = condition._replace(given=model.given_space.states(finite(self.given), like))
        if self.known is None or self.missing is None or self.missing.min() == NOTHING_KNOWN:
            return condition
        known, missing = self.known, self.missing.to(like)
        if (autoencoder := model.space.autoencoder) is None:
            if known.is_floating_point():
                known = finite(known.masked_fill(self.missing == NOTHING_KNOWN, 0))
            return condition._replace(known=model.space.states(known, like), missing=missing)
        # A latent counts as known only if all its pixels are. For a small image, only the means of
        # 2 by 2 blocks of its latents count as known.
        known = model.space.states(known.masked_fill(self.missing == NOTHING_KNOWN, 128), like)
        missing = F.max_pool2d(missing, autoencoder.factor)
        is_reduced = (missing > 0) & (missing < NOTHING_KNOWN)
        known = torch.where(is_reduced, enlarged(block_means(known, 1), 2, known.shape[2:]), known)
        return condition._replace(known=known, missing=missing.masked_fill(is_reduced, 1))

    def imposed_on(self, images: Tensor) -> Tensor:
        """Correct generated images so that known pixels and known block means match exactly."""
        if self.known is None or self.missing is None:
            return images
        found, missing = images.numpy(), self.missing.numpy()
        for level in (k for k in range(1, NOTHING_KNOWN) if (missing == k).any()):
            moved = _with_means(images, self.known, level, self.model.values)
            found = np.where(missing == level, moved.numpy(), found)
        return torch.from_numpy(np.where(missing == 0, self.known.numpy(), found))


def drawn_labels(model: "ImageModel", seed: int, first: int, n: int) -> Tensor:
    """Draw a class for each of n images of a seed, with the frequencies of the training data."""
    ends = np.cumsum(model.frequencies)
    v = noise.uniform(seed, noise.streams("class", first, n), (1,))[:, 0].numpy()
    # The frequencies sum to less than 1 if some training images had no class. Those get -1.
    places = np.searchsorted(ends, v, "right")
    return torch.from_numpy(np.where(places < len(ends), places, -1))


def labels_of(label: Any, classes: Sequence[str]) -> Tensor | None:
    """Convert a class name, or a list of names, to class indices."""
    if label is None:
        return None
    names = label.tolist() if hasattr(label, "tolist") else label
    names = list(names) if isinstance(names, list | tuple) else [names]
    places = {name: class_index(name, classes) for name in dict.fromkeys(names)}
    return torch.tensor([places[name] for name in names], dtype=torch.int64, device="cpu")


def paired(model: "ImageModel", given: Any, any_size: bool = False) -> Tensor | None:
    """Validate `given`, which a model of pairs requires and any other model refuses."""
    if model.given_space is None and given is not None:
        raise RevgenError("The model was not trained on pairs, with data.given. Leave out given.")
    if model.given_space is not None and given is None:
        raise RevgenError("The model was trained on pairs. Name its input images, with given=.")
    space = model.given_space
    return None if space is None else space.checked(given, "given", any_size).cpu()


def known_from_small(small: Tensor, factor: int, size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The `known` and `missing` of images of this size, given them downscaled by `factor`."""
    levels = int(factor).bit_length() - 1
    missing = torch.full((1, 1, *size), levels, dtype=torch.uint8, device="cpu")
    return enlarged(small, factor, size), missing


def reduced(images: Tensor, factor: int, values: Values) -> Tensor:
    """Downscale images by averaging blocks, in the data's dtype. The result can be a `small`."""
    return typed(block_means(images.double(), factor.bit_length() - 1), values)


def as_mask(mask: Any, size: Sequence[int]) -> Tensor:
    """Convert a user's mask to booleans (N, 1, H, W). Numbers above half the maximum are true."""
    if isinstance(mask, str | os.PathLike):
        raise RevgenError("Here the mask must be an array. For files, use revgen.inpaint.")
    mask = torch.as_tensor(mask if isinstance(mask, Tensor) else np.array(mask)).cpu()
    if mask.shape[-2:] != tuple(size) or mask.shape[1:-2] not in ((), (1,)):
        raise RevgenError(
            f"The mask has the shape {tuple(mask.shape)}, and the images are {size[0]}x{size[1]}. "
            "Give (H, W) for all of them, or (N, H, W)."
        )
    if mask.dtype != torch.bool:
        mask = mask.float() > mask.float().max().clamp(min=0) / 2
    return mask.reshape(-1, 1, *size)


def factor_of(small: Sequence[int], size: Sequence[int]) -> int | None:
    """The factor in FACTORS that downscales `size` to `small`, rounding up, or None."""
    return next((f for f in FACTORS if tuple(small) == tuple(-(-side // f) for side in size)), None)


def finite(x: Tensor) -> Tensor:
    """Return a user's images or their states, or raise an error if any value is NaN or infinite."""
    if x.is_floating_point() and not x.isfinite().all():
        raise RevgenError("The images hold NaN or infinite values. Fill them in, or mask them.")
    return x


def _with_means(images: Tensor, means: Tensor, level: int, values: Values) -> Tensor:
    """Shift each block of side 2^level so that its mean is the value of `means` there."""
    size, side = images.shape[2:], 2**level
    x, target = images.double(), means[..., ::side, ::side].double()
    x = x + enlarged(target - block_means(x, level), side, size)
    if not values.is_integer:
        return typed(x, values)
    # If a block would leave the dtype's range, reduce its contrast. Clipping would move its mean.
    limits, middle = np.iinfo(values.dtype), enlarged(target, side, size)
    room = torch.where(x > middle, limits.max - middle, middle - limits.min)
    excess = F.max_pool2d((x - middle).abs() / (room + 1e-9), side, ceil_mode=True).clamp(min=1)
    x = middle + (x - middle) / enlarged(excess, side, size)
    # Round the cumulative sums rather than each pixel, which preserves the sum of each block.
    blocks = F.pixel_unshuffle(F.pad(x, (0, -size[1] % side, 0, -size[0] % side)), side)
    totals = (blocks.unflatten(1, (-1, side**2)).cumsum(2) + 0.4999).floor()
    blocks = totals.diff(dim=2, prepend=torch.zeros_like(totals[:, :, :1])).flatten(1, 2)
    return typed(F.pixel_shuffle(blocks, side)[..., : size[0], : size[1]], values)
