"""The Lightning data module for images."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from PIL import Image

from revgen.core.devices import choose_device
from revgen.data import leakage, sources
from revgen.data.image_set import ImageSet, Rows
from revgen.data.listing import summarise_skipped
from revgen.data.spec import Request, Size, as_key
from revgen.errors import RevgenError, check_choice, check_integer
from revgen.evaluation.previews import preview
from revgen.images.autoencoder import Autoencoder
from revgen.images.model import ImageModel
from revgen.images.space import statistics_of
from revgen.networks.sizes import area_for
from revgen.storage.output import PathLike
from revgen.training.batches import Batches, own_rows
from revgen.training.latents import latents_of
from revgen.values import Values

BATCH = {"cpu": (64, 2**16), "cuda": (256, 2**20)}
"""The most images and pixels that one device takes of a default batch."""
SMALLEST_BATCH = 4
SHORTEST_EPOCH = 16
VALIDATION_PIXELS, VALIDATION_IMAGES, VALIDATION_BATCHES = 2**15, (4, 32), (4, 32)
"""The pixels of a held-out batch, the range of its images, and the range of their number."""


class ImageDataModule(LightningDataModule):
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
        batch_size: Of all devices together. By default it follows the devices and the size.
        autoencoder: The name or folder of a diffusers `AutoencoderKL`. Batches are then latents.
        seed: For the order of the images, their crops and their mirroring.
    """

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
        labels: bool = True,
        flip: bool = False,
        batch_size: int | None = None,
        autoencoder: PathLike | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.request = Request(size, channels, fit, split, labels, crop, root, cache)
        sources.check_root(data, self.request)
        check_choice("data.flip", flip, (True, False))
        if batch_size is not None:
            check_integer("data.batch_size", batch_size, 1)
        self.data, self.given, self.given_request = data, given, Request()
        self.flip, self.batch_size, self.seed = flip, batch_size, seed
        self.autoencoder: Autoencoder | None = None
        if autoencoder is not None:
            self.use(Autoencoder.find(str(autoencoder)))

    @functools.cached_property
    def images(self) -> ImageSet:
        """The training and the held-out images, read on first use."""
        images = sources.read(self.data, self.request, True, self.given, self.given_request)
        self.held_out_digests = np.unique(images.val.digests)
        return images

    @functools.cached_property
    def examples(self) -> tuple[Rows, Rows]:
        """What the network sees of the training and the held-out images: crops, latents or all."""
        rows, held_out = self._encoded(mirrored=False), self.images.held_out
        train, val = (
            rows.where(x).fixed_crops(self.request.crop_size) for x in (~held_out, held_out)
        )
        return train, val

    @property
    def classes(self) -> tuple[str, ...]:
        """The names that labels stand for."""
        return self.images.classes if self.request.labels else ()

    @property
    def fingerprint(self) -> str:
        """Changes with the prepared images, and not with their place."""
        return self.images.fingerprint

    def suit(self, device_type: str, minutes: float) -> None:
        """Let large images be reduced only as far as this device and this time limit need."""
        factor = 1 if self.autoencoder is None else self.autoencoder.factor
        self.request = dataclasses.replace(
            self.request, area=area_for(device_type, minutes, factor)
        )

    def new_model(self, **architecture: Any) -> ImageModel:
        """An untrained model that suits the images."""
        train: Any = self.examples[0]  # It is indexed as an array is.
        options: dict[str, Any] = {"classes": self.classes, "alpha": self.images.spec.alpha}
        if spec := self.images.given_spec:
            options |= {"given": train.given, "given_alpha": spec.alpha}
        model = ImageModel.for_images(train, seed=self.seed, **options, **architecture)
        model.space = dataclasses.replace(model.space, autoencoder=self.autoencoder)
        return self._described(model)

    def adapt(self, model: ImageModel) -> ImageModel:
        """A copy of a model to fine-tune, with its shape and with the data's classes and units."""
        if "cropped_from" in model.preparation and self.request.size is self.request.crop is None:
            self.request = dataclasses.replace(self.request, crop=as_key(model.shape[1:]))
        fit = self.request.fit
        self.follow(model)
        if self.request.crop is not None:  # Whether to cut tiles depends on the new images.
            self.request = dataclasses.replace(self.request, fit=fit)
        if self.autoencoder is None:
            self.request = dataclasses.replace(self.request, dtype=None, white_level=0)
            self.given_request = dataclasses.replace(self.given_request, dtype=None)
        model, train = model.with_classes(self.classes), self.examples[0]
        if self.autoencoder is None:
            model.space = statistics_of(train, self.seed, self.images.spec.alpha)[0]
        if train.given is not None and self.images.given_spec is not None:
            model.given_space = statistics_of(train.given, self.seed, self.images.given_spec.alpha)[
                0
            ]
        return self._described(model)

    def follow(self, model: ImageModel, run: Path | None = None) -> None:
        """Read the images as this model takes them, and split them as its `run` did."""
        if (model.given_space is None) != (self.given is None):
            kind = "Leave out" if model.given_space is None else "It needs"
            was = "was not" if model.given_space is None else "was"
            raise RevgenError(f"The model {was} trained on pairs. {kind} data.given.")
        own = model.space.autoencoder
        if self.autoencoder is not None and (own is None or own.sha256 != self.autoencoder.sha256):
            raise RevgenError(
                "The model was not trained with that autoencoder. Leave that key out."
            )
        self.request = self.request.for_model(model, crops=self.request.crop is not None)
        if own is not None:
            self.use(own)
        if model.given_space is not None:
            self.given_request = Request().for_model(model, given=True)
        if run is not None:
            self.request = leakage.with_run_split(self.request, run)
        for name in "images", "examples":
            vars(self).pop(name, None)

    def after(self, earlier: np.ndarray) -> dict[str, np.ndarray]:
        """Hold out no image with one of these digests. Returns the run's files of digests."""
        images = leakage.drop_leaked(self.images, earlier, exact=self.request.format_1)
        if len(images.rows) < len(self.images.rows):
            self.images = images
            vars(self).pop("examples", None)
        files = {leakage.TRAINED_ON: np.union1d(earlier, images.train.digests)}
        return files if self.request.format_1 else files | {leakage.HELD_OUT: self.held_out_digests}

    def choices(self) -> dict[str, Any]:
        """The settings that follow the images and the devices unless they are given."""
        _, channels, *size = self.images.train.shape
        chosen: dict[str, Any] = {
            "size": as_key(size),
            "channels": channels,
            "batch_size": self._batch_size(),
        }
        chosen["fit"] = self.images.spec.fit
        chosen |= {"crop": as_key(window)} if (window := self.request.crop_size) else {}
        return {f"data.{key}": value for key, value in chosen.items()}

    def summary(self) -> str:
        """What is trained on, and what is not."""
        images, window = self.images, self.request.crop_size
        (count, channels, height, width), spec = images.train.shape, images.spec
        kind = Values(spec.dtype, alpha=spec.alpha).summary(channels)
        part = (
            f"{window[0]}x{window[1]} crops of "
            if window
            else "the latents of " * bool(self.autoencoder)
        )
        classes = f" in {len(self.classes):,} classes" if self.classes else ""
        return (f"{summarise_skipped(images.skipped)}\n" if images.skipped else "") + (
            f"Training on {part}{count:,} {kind} images of {height}x{width} pixels{classes}"
            f"{'' if self.given is None else ', with inputs'} ({len(images.val):,} more held out)"
        )

    def preview(self, model: ImageModel) -> Image.Image:
        """Samples from a fixed seed, beside their classes or their conditions."""
        train, val = self.examples
        return preview(model, val or train)

    def prepare_data(self) -> None:
        """Download and decode, on one process of each machine."""
        _ = self.examples

    def train_dataloader(self) -> Batches:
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

        return Batches(batch, length, self.trainer, ahead=self._on_gpu())

    def val_dataloader(self) -> Batches | list[Any]:
        """Held-out batches that follow from the images alone, so that losses always compare.

        They are few enough to cost little, or a few images repeated. Every rank takes them all.
        """
        if len(images := self.examples[1]) == 0:
            return []
        size = int(np.clip(VALIDATION_PIXELS // _pixels_of(images), *VALIDATION_IMAGES))
        length = int(np.clip(math.ceil(len(images) / size), *VALIDATION_BATCHES))
        chosen = np.resize(np.random.default_rng(0).permutation(len(images)), (length, size))
        return Batches(lambda i: _as_batch(self._arrays(images.where(chosen[i]))), length)

    def _arrays(self, rows: Rows) -> list[np.ndarray]:
        if rows.given is not None:
            return [np.array(rows[:]), rows.labels, np.array(rows.given[:])]
        return [np.array(rows[:]), rows.labels] if self.classes else [np.array(rows[:])]

    def use(self, autoencoder: Autoencoder) -> None:
        """Have batches be this autoencoder's latents."""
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
        own: Any = {"channels": autoencoder.channels, "dtype": "uint8", "multiple": factor}
        area = area_for("cpu", 0, factor)
        self.autoencoder, self.request = autoencoder, dataclasses.replace(request, **own, area=area)

    def _encoded(self, mirrored: bool) -> Rows:
        if self.autoencoder is None:
            return self.images.rows
        device = self.trainer.strategy.root_device if self.trainer else choose_device()
        return latents_of(self.images, self.autoencoder, mirrored, device, self.request.cache)

    def _described(self, model: ImageModel) -> ImageModel:
        """The model, with what it must remember of the data."""
        labels, spec = self.images.train.labels, self.images.spec
        counts = np.bincount(labels[labels >= 0], minlength=len(self.classes))
        model.frequencies = tuple((counts / len(labels)).tolist()) if self.classes else ()
        model.preparation = {"fit": spec.fit}
        if self.request.crop is not None:
            model.preparation["cropped_from"] = list(spec.size)
            if self.images.given_spec is not None:
                model.preparation["zoom"] = self.images.given_spec.zoom
        return model

    def _on_gpu(self) -> bool:
        return self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"

    def _batch_size(self) -> int:
        most, pixels = BATCH["cuda" if self._on_gpu() else "cpu"]
        each = min(most, max(SMALLEST_BATCH, pixels // _pixels_of(self.examples[0])))
        return self.batch_size or each * (self.trainer.world_size if self.trainer else 1)


def _pixels_of(rows: Rows) -> int:
    """Those of one image, with each four channels beyond the first four counted again."""
    return math.prod(rows.shape[2:]) * max(4, rows.shape[1]) // 4


def _as_batch(arrays: list[np.ndarray]) -> Any:
    tensors = tuple(torch.from_numpy(np.ascontiguousarray(x)) for x in arrays)
    return tensors if len(tensors) > 1 else tensors[0]
