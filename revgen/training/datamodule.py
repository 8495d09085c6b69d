"""The Lightning data module for images."""

import functools
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from revgen.data.arrays import read_arrays, resize
from revgen.data.folder import read_folder
from revgen.data.images import ImageSet, Size, check_format, with_channels
from revgen.data.named import NAMES, TORCHVISION, read_named
from revgen.errors import RevgenError, check_integer
from revgen.evaluation.pictures import grid, grid_capacity
from revgen.learned.model import ImageModel
from revgen.output import PathLike

BATCH = {"cpu": (64, 2**16), "cuda": (256, 2**20)}
"""The most images and pixels in a default batch."""
SMALLEST_BATCH = 4
SHORTEST_EPOCH = 16
VALIDATION_BATCHES = 16
PREVIEW_PIXELS = 2**17


class ImageDataModule(LightningDataModule):
    """Batches of uint8 images (N, C, H, W).

    Args:
        data: "demo", "fashion_mnist", "mnist" or "cifar10"; any other string or a Path, as a
            folder; or an array, a list or a torch Dataset of images.
        root: A copy on disk of a named set, to use in place of a download.
        size: The side, or (height, width). By default the images' own if they share one of at
            most 128 pixels, and otherwise 32.
        channels: 1 or 3. By default 3 if any image has colour.
        batch_size: By default it follows the device and the size.
        seed: For the order of the images.
    """

    def __init__(
        self,
        data: Any = "demo",
        *,
        root: PathLike | None = None,
        size: Size = None,
        channels: int | None = None,
        batch_size: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        check_format(size, channels)
        if batch_size is not None:
            check_integer("data.batch_size", batch_size, 1)
        self.name = data if isinstance(data, str) and data in NAMES else None
        is_folder = self.name is None and isinstance(data, str | os.PathLike)
        self.path = Path(data).expanduser() if is_folder else None
        if root is not None and self.name not in TORCHVISION:
            raise RevgenError(
                f"data.root is a copy of a named set. Add data={' or '.join(TORCHVISION)}. "
                "For a folder of images, use data.path=."
            )
        self.root = None if root is None else Path(root).expanduser()
        self.data, self.size, self.channels = data, size, channels
        self.batch_size, self.seed = batch_size, seed

    @functools.cached_property
    def images(self) -> ImageSet:
        """The training and the held-out images, read on first use."""
        if self.path:
            images = read_folder(self.path, self.size)
        elif self.name:
            images = read_named(self.name, self.root)
            if self.size is not None:
                images = ImageSet(resize(images.train, self.size), resize(images.val, self.size))
        else:
            images = read_arrays(self.data, self.size)
        return with_channels(images, self.channels)

    def new_model(self, **architecture: Any) -> ImageModel:
        """An untrained model that suits the images."""
        return ImageModel.for_images(self.images.train, seed=self.seed, **architecture)

    def summary(self) -> str:
        """What is trained on, and what is not."""
        skipped, (count, channels, height, width) = self.images.skipped, self.images.train.shape
        more = "; ..." if len(skipped) > 5 else ""
        return (
            f"Skipped {len(skipped)} files: {'; '.join(skipped[:5])}{more}\n" if skipped else ""
        ) + (
            f"Training on {count:,} {'grey' if channels == 1 else 'colour'} images of "
            f"{height}x{width} pixels ({len(self.images.val):,} more held out)"
        )

    def preview(self, model: ImageModel) -> Image.Image:
        """A grid of samples from a fixed seed."""
        side = max(2, math.isqrt(PREVIEW_PIXELS // math.prod(model.shape[1:])))
        return grid(model.sample(min(grid_capacity(model.shape), side**2)))

    def prepare_data(self) -> None:
        """Download, on one process of each machine."""
        _ = self.images

    def train_dataloader(self) -> DataLoader[Any]:
        """Shuffled batches. A small set is repeated, so that an epoch is never very short."""
        images, batch_size = self.images.train, self._batch_size()
        repeats = math.ceil(SHORTEST_EPOCH * batch_size / len(images))
        order = torch.Generator().manual_seed(self.seed)
        indices = np.tile(np.arange(len(images)), repeats)
        return _loader(
            images, indices, batch_size=batch_size, shuffle=True, drop_last=True, generator=order
        )

    def val_dataloader(self) -> DataLoader[Any] | list[Any]:
        """A fixed random choice of the held-out images, few enough to cost little."""
        images, batch_size = self.images.val, self._batch_size()
        indices = np.random.default_rng(0).permutation(len(images))[
            : VALIDATION_BATCHES * batch_size
        ]
        if len(indices) == 0:
            return []
        return _loader(images, indices, batch_size=batch_size, generator=torch.Generator())

    def _batch_size(self) -> int:
        on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        most, pixels = BATCH["cuda" if on_gpu else "cpu"]
        fitting = pixels // math.prod(self.images.train.shape[2:])
        return self.batch_size or min(most, max(SMALLEST_BATCH, fitting))


def _loader(images: np.ndarray, indices: Any, **options: Any) -> DataLoader[Any]:
    return DataLoader(indices, collate_fn=functools.partial(_take, images), **options)


def _take(images: np.ndarray, indices: list[int]) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(images[indices]))
