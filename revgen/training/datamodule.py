"""The Lightning data module for images."""

import functools
import math
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from PIL import Image
from torch import Tensor

from revgen.data import seen, sources
from revgen.data.folder import summarise
from revgen.data.images import ImageSet, Size
from revgen.errors import RevgenError, check_choice, check_integer
from revgen.evaluation.pictures import grid, grid_capacity
from revgen.images.model import ImageModel
from revgen.storage.output import PathLike
from revgen.training.batches import Batches, own_rows

BATCH = {"cpu": (64, 2**16), "cuda": (256, 2**20)}
"""The most images and pixels that one device takes of a default batch."""
SMALLEST_BATCH = 4
SHORTEST_EPOCH = 16
VALIDATION_PIXELS, VALIDATION_IMAGES, VALIDATION_BATCHES = 2**15, (4, 32), (4, 32)
"""The pixels of a held-out batch, the range of its images, and the range of their number."""
PREVIEW_PIXELS = 2**17


class ImageDataModule(LightningDataModule):
    """Batches of uint8 images (N, C, H, W), or of (images, labels) if there are classes.

    Args:
        data: "demo", "fashion_mnist", "mnist" or "cifar10"; any other string or a Path, as a
            folder or a .npy file; or an array, a list or a torch Dataset of images.
        root: A copy on disk of a named set, to use in place of a download.
        cache: Where decoded images are kept. By default, in the user's cache folder.
        size: The side, or (height, width). By default it follows the images.
        channels: 1 or 3. By default 3 if any image has colour.
        labels: Whether to use the classes, if the data have any.
        flip: Whether to mirror half of the training images, left to right.
        batch_size: Of all devices together. By default it follows the devices and the size.
        seed: For the order of the images, and their mirroring.
    """

    def __init__(
        self,
        data: Any = "demo",
        *,
        root: PathLike | None = None,
        cache: PathLike | None = None,
        size: Size = None,
        channels: int | None = None,
        labels: bool = True,
        flip: bool = False,
        batch_size: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.source: dict[str, Any] = {
            "root": root,
            "cache": cache,
            "size": size,
            "channels": channels,
        }
        sources.check(data, **self.source)
        check_choice("data.labels", labels, (True, False))
        check_choice("data.flip", flip, (True, False))
        if batch_size is not None:
            check_integer("data.batch_size", batch_size, 1)
        self.data, self.labels, self.flip = data, labels, flip
        self.batch_size, self.seed, self.white = batch_size, seed, 0

    @functools.cached_property
    def images(self) -> ImageSet:
        """The training and the held-out images, read on first use."""
        return sources.read(self.data, **self.source, white=self.white)

    @property
    def classes(self) -> tuple[str, ...]:
        """The names that labels stand for."""
        return self.images.classes if self.labels else ()

    @property
    def fingerprint(self) -> str:
        """Changes with the prepared images, and not with their place."""
        return self.images.fingerprint

    def new_model(self, **architecture: Any) -> ImageModel:
        """An untrained model that suits the images."""
        images: Any = self.images.train  # It is indexed as an array is.
        model = ImageModel.for_images(images, seed=self.seed, classes=self.classes, **architecture)
        model.white = self.images.white
        return model

    def adapt(self, model: ImageModel) -> ImageModel:
        """A copy of a model to fine-tune. The images take its shape, and it takes their classes."""
        for key, own in _format(model.shape).items():
            if self.source[key] not in (None, own, list(model.shape[1:]), model.shape[1:]):
                raise RevgenError(f"The model of init has data.{key}={own}. Leave that key out.")
            self.source[key] = own
        self.white = model.white
        vars(self).pop("images", None)
        model = model.with_classes(self.classes)
        model.white = model.white or self.images.white
        return model

    def after(self, earlier: np.ndarray) -> np.ndarray:
        """Hold out no image with one of these digests. Returns them with the training images'."""
        self.images = seen.hold_out_unseen(self.images, earlier)
        return np.union1d(earlier, self.images.train.digests)

    def choices(self) -> dict[str, Any]:
        """The settings that follow the images and the devices unless they are given."""
        chosen = _format(self.images.train.shape[1:]) | {"batch_size": self._batch_size()}
        return {f"data.{key}": value for key, value in chosen.items()}

    def summary(self) -> str:
        """What is trained on, and what is not."""
        skipped, (count, channels, height, width) = self.images.skipped, self.images.train.shape
        classes = f" in {len(self.classes):,} classes" if self.classes else ""
        return (f"{summarise(skipped)}\n" if skipped else "") + (
            f"Training on {count:,} {'grey' if channels == 1 else 'colour'} images of "
            f"{height}x{width} pixels{classes} ({len(self.images.val):,} more held out)"
        )

    def preview(self, model: ImageModel) -> Image.Image:
        """A grid of samples from a fixed seed."""
        side = max(2, math.isqrt(PREVIEW_PIXELS // math.prod(model.shape[1:])))
        return grid(model.sample(min(grid_capacity(model.shape), side**2)))

    def prepare_data(self) -> None:
        """Download and decode, on one process of each machine."""
        _ = self.images

    def train_dataloader(self) -> Batches:
        """Shuffled batches. A small set is repeated, so that an epoch is never very short."""
        count, size = len(self.images.train), self._batch_size()
        repeats, rows = math.ceil(SHORTEST_EPOCH * size / count), own_rows(self.trainer, size)
        length = repeats * count // size

        @functools.lru_cache(1)
        def shuffled(epoch: int) -> tuple[np.ndarray, np.ndarray]:
            random = np.random.default_rng([self.seed, epoch])
            order = random.permuted(np.tile(np.arange(count), (repeats, 1)), axis=1)
            return np.resize(order, (length, size)), random.random((length, size)) < self.flip / 2

        def batch(number: int) -> Any:
            chosen, mirrored = (part[number % length, rows] for part in shuffled(number // length))
            pixels = np.array(self.images.train[chosen])
            pixels[mirrored] = pixels[mirrored, ..., ::-1]
            return self._batch(pixels, self.images.train.labels[chosen])

        return Batches(batch, length, self.trainer, ahead=self._on_gpu())

    def val_dataloader(self) -> Batches | list[Any]:
        """Held-out batches that follow from the images alone, so that losses always compare.

        They are few enough to cost little, or a few images repeated. Every rank takes them all.
        """
        if len(images := self.images.val) == 0:
            return []
        size = int(np.clip(VALIDATION_PIXELS // math.prod(images.shape[2:]), *VALIDATION_IMAGES))
        length = int(np.clip(math.ceil(len(images) / size), *VALIDATION_BATCHES))
        chosen = np.resize(np.random.default_rng(0).permutation(len(images)), (length, size))
        return Batches(lambda i: self._batch(images[chosen[i]], images.labels[chosen[i]]), length)

    def _batch(self, pixels: np.ndarray, labels: np.ndarray) -> Tensor | tuple[Tensor, Tensor]:
        images = torch.from_numpy(np.ascontiguousarray(pixels))
        return (images, torch.from_numpy(labels)) if self.classes else images

    def _on_gpu(self) -> bool:
        return self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"

    def _batch_size(self) -> int:
        most, pixels = BATCH["cuda" if self._on_gpu() else "cpu"]
        each = min(most, max(SMALLEST_BATCH, pixels // math.prod(self.images.train.shape[2:])))
        return self.batch_size or each * (self.trainer.world_size if self.trainer else 1)


def _format(shape: tuple[int, ...]) -> dict[str, Any]:
    channels, height, width = shape
    return {"size": height if height == width else [height, width], "channels": channels}
