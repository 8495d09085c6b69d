"""The image model that a run starts from: a new one, or that of `init` adapted to the images.

The public functions are methods of `ImageDataModule`. They also decide how it reads its images,
because the model and the images must agree in shape.
"""

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from revgen.data.spec import as_key
from revgen.errors import RevgenError
from revgen.images.model import ImageModel
from revgen.images.space import statistics_of
from revgen.images.transfer import transfer
from revgen.networks.interface import NetworkFactory
from revgen.networks.sizes import area_for, size_for
from revgen.settings import DEFAULT_MINUTES
from revgen.training.data_interface import Options

if TYPE_CHECKING:
    from revgen.training.datamodule import ImageDataModule

ADJUSTABLE = {"dropout", "network", "repair", "autoencoder"}
"""The `model.` settings that a fine-tuning run may give. The model of `init` fixes the others."""
INHERITED = "components", "autoregressive", "objective", "dropout", "repair"
"""The `model.` settings that the model of `init` keeps when it changes shape."""


def new_model(data: "ImageDataModule", **architecture: Any) -> ImageModel:
    """An untrained model that suits the images."""
    train: Any = data.examples[0]  # It is indexed as an array is.
    options: dict[str, Any] = {"classes": data.classes, "alpha": data.images.spec.alpha}
    if spec := data.images.given_spec:
        options |= {"given": train.given, "given_alpha": spec.alpha}
    model = ImageModel.for_images(train, seed=data.seed, **options, **architecture)
    model.space = dataclasses.replace(model.space, autoencoder=data.autoencoder)
    return _described(data, model)


def untrained(
    data: "ImageDataModule", options: Options, network: NetworkFactory | None, seconds: float | None
) -> tuple[ImageModel, Options]:
    """The model for a new run of this time limit, and the options that were chosen for it."""
    options = options | {"network": network}
    data.use_autoencoder(options.pop("autoencoder", None))
    # Large images are reduced only as far as the device and the time limit require.
    factor = 1 if data.autoencoder is None else data.autoencoder.factor
    minutes = DEFAULT_MINUTES if seconds is None else seconds / 60
    data.change_request(area=area_for(data.device_type(), minutes, factor))
    chosen = {"repair": options.get("repair") or 0.0}
    if network is None and options.get("size") is None:
        chosen["size"] = "tiny" if options["widths"] else _network_size(data, seconds)
    model = new_model(data, **options | chosen)
    return model, chosen | {"components": model.spec.components}


def fine_tuned(
    data: "ImageDataModule", model: Any, options: Options, explicit: Options
) -> tuple[Any, Options]:
    """The model of `init`, adapted to these images, and the options that it fixes."""
    if not isinstance(model, ImageModel):
        raise RevgenError("The model of init reverses a system on vectors. Give an image model.")
    model.set_dropout(options.get("dropout", 0))
    if options.get("repair") is not None:
        model.set_repair(options["repair"])
    data.use_autoencoder(options.get("autoencoder"))
    described = model.describe() | model.architecture["network"]
    fixed = {name: described.get(name) for name in options if name not in ADJUSTABLE}
    for name, own in fixed.items():
        if explicit.get(name, own) != own:
            has = f"no model.{name}" if own is None else f"model.{name}={own}"
            raise RevgenError(
                f"The model of init has {has}. Leave that key out, and any preset that sets it."
            )
    return _adapted(data, model), fixed | {"repair": model.repair}


def _adapted(data: "ImageDataModule", model: ImageModel) -> ImageModel:
    """A copy of a model to fine-tune, with the classes, offsets and scales of these images.

    The images keep their own type. They are prepared at the model's size and channels, unless
    others are asked for, in which case the model changes to suit them.
    """
    if "cropped_from" in model.preparation and data.request.size is data.request.crop is None:
        data.change_request(crop=as_key(model.shape[1:]))
    request, (channels, *size) = data.request, model.shape
    sides = request.crop_size or request.sides or tuple(size)
    if (request.channels or channels, *sides) != model.shape and not model.space.autoencoder:
        return _reshaped(data, model)
    fit = request.fit
    data.prepare_for(model)
    if data.request.crop is not None:  # Whether to cut tiles depends on the new images.
        data.change_request(fit=fit)
    if data.autoencoder is None:
        data.change_request(dtype=None, white_level=0)
        data.given_request = dataclasses.replace(data.given_request, dtype=None)
    model, train = model.with_classes(data.classes), data.examples[0]
    if data.autoencoder is None:
        model.space = statistics_of(train, data.seed, data.images.spec.alpha)[0]
    if train.given is not None and (spec := data.images.given_spec):
        model.given_space = statistics_of(train.given, data.seed, spec.alpha)[0]
    return _described(data, model)


def _reshaped(data: "ImageDataModule", model: ImageModel) -> ImageModel:
    """A model for the requested shape of image, with as many of this one's weights as fit."""
    data.check_suits(model)
    size = data.request.size or (None if data.request.crop else as_key(model.shape[1:]))
    data.change_request(size=size, channels=data.request.channels or model.shape[0])
    old = model.describe()
    new = new_model(data, **{name: old[name] for name in INHERITED})
    share = transfer(model.with_classes(data.classes), new)
    print(f"The images have another shape, and {share:.0%} of the weights are kept.")
    return new.unfreeze()


def _described(data: "ImageDataModule", model: ImageModel) -> ImageModel:
    """Record in the model the class frequencies, and how the images were prepared."""
    labels, spec = data.images.train.labels, data.images.spec
    counts = np.bincount(labels[labels >= 0], minlength=len(data.classes))
    model.frequencies = tuple((counts / len(labels)).tolist()) if data.classes else ()
    model.preparation = {"fit": spec.fit}
    if data.request.crop is not None:
        model.preparation["cropped_from"] = list(spec.size)
        if data.images.given_spec is not None:
            model.preparation["zoom"] = data.images.given_spec.zoom
    return model


def _network_size(data: "ImageDataModule", seconds: float | None) -> str:
    """The size of network that suits the run's limits, its devices and its images."""
    trainer: Any = data.trainer
    shape, seen = data.examples[0].shape, [math.inf]
    if trainer.max_steps > 0:
        seen.append(trainer.max_steps * data.examples_per_update())
    if (trainer.max_epochs or 0) > 0:
        seen.append(trainer.max_epochs * shape[0])
    minutes = math.inf if seconds is None else trainer.world_size * seconds / 60
    return size_for(shape, data.device_type(), minutes, min(seen))
