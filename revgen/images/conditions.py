"""The conditions that a user gives for some images, and the `Condition` of each batch."""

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
class Conditions:
    """Rows on the CPU, in the data's own units. Image i takes row i, and the rows repeat.

    Attributes:
        labels: Places among the classes, or None for no class.
        given: The paired images.
        known, missing: As in `Condition`, but in the shape of the images.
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
    ) -> "Conditions":
        """From a user's keyword arguments. With a `count`, each has one row or so many."""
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
            known = enlarged(small, factor, size)
            missing = torch.full((1, 1, *size), factor.bit_length() - 1, dtype=torch.uint8)
        found = cls(model, labels_of(label, model.classes), paired(model, given), known, missing)
        found.check_rows(count)
        return found

    def check_rows(self, count: int | None) -> None:
        """Refuse a condition that is empty, or has neither one row nor `count`."""
        for name, rows in zip(
            KEYS, (self.labels, self.given, self.known, self.missing), strict=False
        ):
            if rows is not None and (len(rows) == 0 or (count and len(rows) not in (1, count))):
                raise RevgenError(
                    f"{name} has {len(rows)} rows, for {count or 'the'} images. Give one for all, "
                    "or one for each."
                )

    def rows(self, indices: Any) -> "Conditions":
        """Those of these images, with a row for each."""
        fields = {name: x.numpy(force=True) for name, x in vars(self).items() if torch.is_tensor(x)}
        cut: Any = {k: torch.from_numpy(x[np.asarray(indices) % len(x)]) for k, x in fields.items()}
        return dataclasses.replace(self, **cut)

    def on_device(self, n: int) -> Condition:
        """The model's own form of them, when there is a row for each of n images."""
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
        # A latent is known if all its pixels are. A small image's latents lack their finest level.
        known = model.space.states(known.masked_fill(self.missing == NOTHING_KNOWN, 128), like)
        missing = F.max_pool2d(missing, autoencoder.factor)
        is_reduced = (missing > 0) & (missing < NOTHING_KNOWN)
        known = torch.where(is_reduced, enlarged(block_means(known, 1), 2, known.shape[2:]), known)
        return condition._replace(known=known, missing=missing.masked_fill(is_reduced, 1))

    def imposed_on(self, images: Tensor) -> Tensor:
        """Drawn images with exactly the known pixels, and exactly the known means of blocks."""
        if self.known is None or self.missing is None:
            return images
        found, missing = images.numpy(), self.missing.numpy()
        for level in (k for k in range(1, NOTHING_KNOWN) if (missing == k).any()):
            moved = _with_means(images, self.known, level, self.model.values)
            found = np.where(missing == level, moved.numpy(), found)
        return torch.from_numpy(np.where(missing == 0, self.known.numpy(), found))


def drawn_labels(model: "ImageModel", seed: int, first: int, n: int) -> Tensor:
    """A class for each of these images of a seed, by its frequency in the training data."""
    ends = np.cumsum(model.frequencies)
    v = noise.uniform(seed, noise.streams("class", first, n), (1,))[:, 0].numpy()
    places = np.searchsorted(ends, v, "right")  # Beyond the last are the images of no class.
    return torch.from_numpy(np.where(places < len(ends), places, -1))


def labels_of(label: Any, classes: Sequence[str]) -> Tensor | None:
    """The place of a class's name, or of each name in a list."""
    if label is None:
        return None
    names = label.tolist() if hasattr(label, "tolist") else label
    names = list(names) if isinstance(names, list | tuple) else [names]
    places = {name: class_index(name, classes) for name in dict.fromkeys(names)}
    return torch.tensor([places[name] for name in names], dtype=torch.int64, device="cpu")


def paired(model: "ImageModel", given: Any, any_size: bool = False) -> Tensor | None:
    """The paired images, which a model needs if it was trained on pairs and refuses otherwise."""
    if model.given_space is None and given is not None:
        raise RevgenError("The model was not trained on pairs, with data.given. Leave out given.")
    if model.given_space is not None and given is None:
        raise RevgenError("The model was trained on pairs. Name its input images, with given=.")
    space = model.given_space
    return None if space is None else space.checked(given, "given", any_size).cpu()


def reduced(images: Tensor, factor: int, values: Values) -> Tensor:
    """The `small` of these images: the means of their blocks, in the data's type."""
    return typed(block_means(images.double(), factor.bit_length() - 1), values)


def as_mask(mask: Any, size: Sequence[int]) -> Tensor:
    """A user's mask as booleans (N, 1, H, W). Numbers are true above half of the greatest."""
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
    """The factor by which `size` is reduced to `small`, if there is one."""
    return next((f for f in FACTORS if tuple(small) == tuple(-(-side // f) for side in size)), None)


def finite(x: Tensor) -> Tensor:
    """A user's images or their states, if they are all numbers."""
    if x.is_floating_point() and not x.isfinite().all():
        raise RevgenError("The images hold NaN or infinite values. Fill them in, or mask them.")
    return x


def _with_means(images: Tensor, means: Tensor, level: int, values: Values) -> Tensor:
    """The images with each block moved to have the mean that `means` has there."""
    size, side = images.shape[2:], 2**level
    x, target = images.double(), means[..., ::side, ::side].double()
    x = x + enlarged(target - block_means(x, level), side, size)
    if not values.is_integer:
        return typed(x, values)
    # A block that would leave the type's range loses contrast, which keeps its mean.
    limits, middle = np.iinfo(values.dtype), enlarged(target, side, size)
    room = torch.where(x > middle, limits.max - middle, middle - limits.min)
    excess = F.max_pool2d((x - middle).abs() / (room + 1e-9), side, ceil_mode=True).clamp(min=1)
    x = middle + (x - middle) / enlarged(excess, side, size)
    # Rounding running totals, and not each pixel, keeps the sum of each block.
    blocks = F.pixel_unshuffle(F.pad(x, (0, -size[1] % side, 0, -size[0] % side)), side)
    totals = (blocks.unflatten(1, (-1, side**2)).cumsum(2) + 0.4999).floor()
    blocks = totals.diff(dim=2, prepend=torch.zeros_like(totals[:, :, :1])).flatten(1, 2)
    return typed(F.pixel_shuffle(blocks, side)[..., : size[0], : size[1]], values)
