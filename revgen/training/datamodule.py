"""The Lightning data module for images."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from revgen.core.devices import choose_device
from revgen.data import leakage, sources
from revgen.data.image_set import ImageSet, Rows
from revgen.data.listing import summarise_skipped
from revgen.data.spec import Request, Size, as_key
from revgen.errors import RevgenError
from revgen.evaluation.previews import preview
from revgen.images.autoencoder import Autoencoder
from revgen.images.model import ImageModel
from revgen.networks.sizes import area_for
from revgen.settings import LoaderSettings
from revgen.storage.output import PathLike
from revgen.training import finishing, first_model, monitor
from revgen.training.data_interface import DataModule, Diagnostics
from revgen.training.latents import latents_of
from revgen.training.loader import TrainingLoader, ValidationLoader, own_rows
from revgen.values import Values

BATCH = {"cpu": (64, 2**16), "cuda": (256, 2**20)}
"""The most images and the most pixels on each device, in a batch of the default size."""
SMALLEST_BATCH = 4
SHORTEST_EPOCH = 16
VALIDATION_PIXELS, VALIDATION_IMAGES, VALIDATION_BATCHES = 2**15, (4, 32), (4, 32)
"""The pixels in a validation batch, and the bounds on its images and on the number of batches."""


class ImageDataModule(DataModule):
    """Batches of images (N, C, H, W), of (images, labels), or of (images, labels, inputs).

    Args:
        data: "demo", "fashion_mnist", "mnist" or "cifar10"; any other string or a Path, as in
            `read_images`; or an array, a list or a torch Dataset of images.
        given: The inputs that are paired with the images, from a source of any such kind.
        root: A copy on disk of a named set, to use in place of a download.
        cache, size, channels, fit, split: As in `read_images`.
        crop: A side, or (height, width), to train on random crops of that size.
        labels: Whether to use the classes, if the data have any.
        flip: Whether to mirror half of the training images, left to right.
        batch_size: Summed over all devices. The default depends on them and on the image size.
        autoencoder: The name or folder of a diffusers `AutoencoderKL`. Batches are then latents.
        seed: For the order of the images, their crops and their mirroring.
    """

    ema_check_size = 1024
    new_model, untrained = first_model.new_model, first_model.untrained
    fine_tuned = first_model.fine_tuned

    def __init__(
        self,
        data: Any = "demo",
        *,
        given: Any = None,
        root: PathLike | None = None,
        cache: PathLike | None = None,
        size: Size = None,
        channels: int | None = None,
        fit: str | None = None,
        split: str | None = None,
        crop: Size = None,
        labels: bool = LoaderSettings.labels,
        flip: bool = LoaderSettings.flip,
        batch_size: int | None = None,
        autoencoder: PathLike | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.request = Request(size, channels, fit, split, labels, crop, root, cache)
        sources.check_root(data, self.request)
        LoaderSettings(flip=flip, batch_size=batch_size)  # This checks them.
        self.data, self.given, self.given_request = data, given, Request()
        self.flip, self.batch_size, self.seed = flip, batch_size, seed
        self.has_private_pictures = given is not None
        self.autoencoder: Autoencoder | None = None
        self.use_autoencoder(autoencoder)

    @functools.cached_property
    def images(self) -> ImageSet:
        """The training and the held-out images, read on first use."""
        images = sources.read(self.data, self.request, True, self.given, self.given_request)
        self.held_out_digests = np.unique(images.val.digests)
        return images

    @functools.cached_property
    def examples(self) -> tuple[Rows, Rows]:
        """The training and the held-out examples, which are whole images, crops or latents."""
        rows, held_out = self._encoded(mirrored=False), self.images.held_out
        train, val = (
            rows.where(x).fixed_crops(self.request.crop_size) for x in (~held_out, held_out)
        )
        return train, val

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of their labels."""
        return self.images.classes if self.request.labels else ()

    @property
    def fingerprint(self) -> str:
        """A hash of the prepared images, which does not depend on where their files are."""
        return self.images.fingerprint

    def resume(self, model: Any, run: Path) -> None:
        if isinstance(model, ImageModel):  # A system's run is refused later, by its fingerprint.
            self.prepare_for(model)
            self.request = leakage.with_run_split(self.request, run)

    def settle_split(self, earlier_run: Path | str | None) -> dict[str, np.ndarray]:
        earlier = leakage.read_digests(earlier_run)
        images = leakage.drop_leaked(self.images, earlier, exact=self.request.format_1)
        if len(images.rows) < len(self.images.rows):
            self.images = images
            vars(self).pop("examples", None)
        files = {leakage.TRAINED_ON: np.union1d(earlier, images.train.digests)}
        return files if self.request.format_1 else files | {leakage.HELD_OUT: self.held_out_digests}

    def choices(self) -> dict[str, Any]:
        _, channels, *size = self.images.train.shape
        chosen: dict[str, Any] = {"size": as_key(size), "channels": channels}
        chosen |= {"batch_size": self._batch_size(), "fit": self.images.spec.fit}
        return chosen | ({"crop": as_key(window)} if (window := self.request.crop_size) else {})

    def summary(self) -> str:
        images, window = self.images, self.request.crop_size
        (count, channels, height, width), spec = images.train.shape, images.spec
        kind = Values(spec.dtype, alpha=spec.alpha).summary(channels)
        part = "the latents of " if self.autoencoder else ""
        if window:
            part = f"{window[0]}x{window[1]} crops of "
        classes = f" in {len(self.classes):,} classes" if self.classes else ""
        return (f"{summarise_skipped(images.skipped)}\n" if images.skipped else "") + (
            f"Training on {part}{count:,} {kind} images of {height}x{width} pixels{classes}"
            f"{'' if self.given is None else ', with inputs'} ({len(images.val):,} more held out)"
        )

    def preview(self, model: ImageModel) -> Image.Image:
        """Samples from a fixed seed, beside their classes or their conditions."""
        train, val = self.examples
        return preview(model, val or train)

    def diagnostics(self, model: ImageModel) -> Diagnostics:
        return monitor.diagnose(model.on_latents(), *self.examples)

    def finalised(self, model: ImageModel, finished: bool) -> ImageModel:
        finishing.calibrate(model, self.examples[0])
        if finished and self.trainer:
            seen = self.trainer.global_step * self.examples_per_update()
            finishing.tune(model, *self.examples, examples_seen=seen)
        return model

    def check_samples(self, model: ImageModel, examples_seen: int) -> None:
        finishing.check_copies(model.on_latents(), *self.examples, examples_seen)

    def prepare_data(self) -> None:
        """Download and decode, on one process of each machine."""
        _ = self.examples

    def train_dataloader(self) -> TrainingLoader:
        """Shuffled batches. A small set is repeated, so that an epoch is never very short."""
        count, size, window = len(self.images.train), self._batch_size(), self.request.crop_size
        repeats, rows = math.ceil(SHORTEST_EPOCH * size / count), own_rows(self.trainer, size)
        length = repeats * count // size
        train, reflections = self.images.train if window else self.examples[0], None
        if self.autoencoder is not None and self.flip:
            reflections = self._encoded(mirrored=True).where(~self.images.held_out)

        @functools.lru_cache(1)
        def shuffled(epoch: int) -> tuple[np.ndarray, np.ndarray]:
            random = np.random.default_rng([self.seed, epoch])
            order = random.permuted(np.tile(np.arange(count), (repeats, 1)), axis=1)
            return np.resize(order, (length, size)), random.random((length, size)) < self.flip / 2

        def batch(number: int) -> Any:
            chosen, mirrored = (part[number % length] for part in shuffled(number // length))
            some = train.where(chosen)
            if window:
                some = some.cropped(window, np.random.default_rng([self.seed, number, 1]))
            pixels, *others = parts = self._arrays(some.where(rows))
            for images in pixels, *others[1:]:
                images[mirrored[rows]] = images[mirrored[rows], ..., ::-1]
            if reflections is not None:
                pixels[mirrored[rows]] = reflections[chosen[rows][mirrored[rows]]]
            return _as_batch(parts)

        return TrainingLoader(batch, length, self.trainer, prefetch=self.device_type() == "cuda")

    def val_dataloader(self) -> ValidationLoader | list[Any]:
        """Held-out batches that depend only on the images, so that the losses of runs compare.

        A large set is subsampled, and a small one is repeated. Every rank takes all the batches.
        """
        if len(images := self.examples[1]) == 0:
            return []
        size = int(np.clip(VALIDATION_PIXELS // _pixels_of(images), *VALIDATION_IMAGES))
        length = int(np.clip(math.ceil(len(images) / size), *VALIDATION_BATCHES))
        chosen = np.resize(np.random.default_rng(0).permutation(len(images)), (length, size))
        return ValidationLoader(lambda i: _as_batch(self._arrays(images.where(chosen[i]))), length)

    def change_request(self, **changes: Any) -> None:
        """Change how the images will be read."""
        self.request = dataclasses.replace(self.request, **changes)

    def prepare_for(self, model: ImageModel) -> None:
        """Have the images read as this model takes them."""
        self.check_suits(model)
        self.request = self.request.for_model(model, crops=self.request.crop is not None)
        if model.space.autoencoder is not None:
            self._use_latents(model.space.autoencoder)
        if model.given_space is not None:
            self.given_request = Request().for_model(model, given=True)
        for name in "images", "examples":  # They are read again on their next use.
            vars(self).pop(name, None)

    def check_suits(self, model: ImageModel) -> None:
        """Refuse a model that differs from the data in its paired inputs or its autoencoder."""
        if model.given_space is None and self.given is not None:
            raise RevgenError("The model was not trained on pairs. Leave out data.given.")
        if model.given_space is not None and self.given is None:
            raise RevgenError("The model was trained on pairs. It needs data.given.")
        own = model.space.autoencoder
        if self.autoencoder is not None and (own is None or own.sha256 != self.autoencoder.sha256):
            raise RevgenError(
                "The model was not trained with that autoencoder. Leave that key out."
            )

    def use_autoencoder(self, name: PathLike | None) -> None:
        """Have the batches hold this autoencoder's latents. None changes nothing."""
        if name is not None:
            self._use_latents(Autoencoder.find(str(name)))

    def device_type(self) -> str:
        """The Trainer's kind of device, or "cpu" without a Trainer."""
        return self.trainer.strategy.root_device.type if self.trainer else "cpu"

    def examples_per_update(self) -> int:
        """The batch size over all devices, times the gradient accumulation."""
        return self._batch_size() * (self.trainer.accumulate_grad_batches if self.trainer else 1)

    def _arrays(self, rows: Rows) -> list[np.ndarray]:
        if rows.given is not None:
            return [np.array(rows[:]), rows.labels, np.array(rows.given[:])]
        return [np.array(rows[:]), rows.labels] if self.classes else [np.array(rows[:])]

    def _use_latents(self, autoencoder: Autoencoder) -> None:
        request, factor = self.request, autoencoder.factor
        if self.given is not None or request.crop is not None:
            raise RevgenError(
                "model.autoencoder takes whole images. Leave out data.crop and data.given."
            )
        if any(side % factor for side in request.sides or ()):
            raise RevgenError(f"With this autoencoder, data.size must be a multiple of {factor}.")
        if request.channels not in (None, autoencoder.channels):
            raise RevgenError(
                f"The autoencoder has data.channels={autoencoder.channels}. Leave it out."
            )
        self.autoencoder, area = autoencoder, area_for("cpu", 0, factor)
        self.change_request(
            channels=autoencoder.channels, dtype="uint8", multiple=factor, area=area
        )

    def _encoded(self, mirrored: bool) -> Rows:
        if self.autoencoder is None:
            return self.images.rows
        device = self.trainer.strategy.root_device if self.trainer else choose_device()
        return latents_of(self.images, self.autoencoder, mirrored, device, self.request.cache)

    def _batch_size(self) -> int:
        most, pixels = BATCH.get(self.device_type(), BATCH["cpu"])
        each = min(most, max(SMALLEST_BATCH, pixels // _pixels_of(self.examples[0])))
        return self.batch_size or each * (self.trainer.world_size if self.trainer else 1)


def _pixels_of(rows: Rows) -> int:
    """The pixels of one image, multiplied by channels / 4 if it has more than four channels."""
    return math.prod(rows.shape[2:]) * max(4, rows.shape[1]) // 4


def _as_batch(arrays: list[np.ndarray]) -> Any:
    tensors = tuple(torch.from_numpy(np.ascontiguousarray(x)) for x in arrays)
    return tensors if len(tensors) > 1 else tensors[0]
