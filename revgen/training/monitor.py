"""What the dashboards show of an image model, beside its loss, and the last check of a run."""

import logging
import time

import torch
from lightning.pytorch import Trainer

from revgen.core.diffusion import DEFAULT_STEPS
from revgen.data.image_set import Rows
from revgen.data.prepared import evenly_spaced
from revgen.evaluation import memorisation
from revgen.evaluation.calibration import Calibration, block_names
from revgen.evaluation.display import grid
from revgen.evaluation.report import moments
from revgen.images.model import ImageModel
from revgen.training.datamodule import ImageDataModule
from revgen.training.loggers import log_histogram, log_numbers, log_picture

MEASURED_PIXELS = 2**16
MOST_CHANNELS, SEARCHED = 8, 32
TIME_SHARE = 0.02
"""A report is left out if the earlier ones have taken more than this share of the run."""


class Monitor:
    """Reports on the averaged model from time to time, and always at the end."""

    def __init__(self) -> None:
        self.start, self.spent = time.monotonic(), 0.0

    def report(
        self, trainer: Trainer, data: ImageDataModule, model: ImageModel, last: bool
    ) -> None:
        """Log the chain, the samples' channels, and the likelihood and v of held-out images."""
        if not last and self.spent > TIME_SHARE * (time.monotonic() - self.start):
            return
        start, (train, val), model = time.monotonic(), data.examples, model.on_latents()
        count, real = _count(model.shape), few_of(train, 8)
        given = few_of(train).inputs()
        states = model.states(min(4, count), given=given)
        chain = grid(states.flatten(0, 1), states.shape[1], model.values)
        log_picture(trainer, "samples/chain", chain, private=given is not None)

        metrics: dict[str, float] = {}
        channels = model.shape[0]
        names = {1: ["grey"], 3: "RGB"}.get(
            channels, "RGBA" if model.values.alpha else range(channels)
        )
        for side, images in ("samples", model.sample(count, given=given)), ("data", real[:]):
            for key, values in moments(images).items():
                each = zip(names[:MOST_CHANNELS], values, strict=False)
                metrics |= {f"val_channels/{key}_{name}_{side}": value for name, value in each}
        if len(val):
            metrics |= _held_out(trainer, model, few_of(val))
        log_numbers(trainer, metrics)
        self.spent += time.monotonic() - start


def _held_out(trainer: Trainer, model: ImageModel, images: Rows) -> dict[str, float]:
    trace, calibration = model.trace(images[:], given=images.inputs()), Calibration()
    calibration.add(trace)
    names = [name.replace(" ", "_") for name in block_names(trace.z.shape[1])]
    metrics = {"val/bits_per_dim": float(trace.bits.sum(1).mean())}
    metrics["val/calibration_error"] = float(calibration.kolmogorov().max())
    levels = model.schedule(torch.linspace(1, 0, DEFAULT_STEPS + 1)).tolist()
    for k, level in enumerate(levels, 1):
        metrics[f"val_by_noise_level/{names[k]}_from_{level:.3g}"] = float(trace.bits[:, k].mean())
        log_histogram(trainer, f"val_v/{names[k]}", calibration.histogram()[k].numpy())
    return metrics


def _count(shape: tuple[int, ...]) -> int:
    return max(2, min(64, MEASURED_PIXELS // (shape[-2] * shape[-1])))


def few_of(images: Rows, batches: int = 1) -> Rows:
    """The same few images each time, from all over the set."""
    return images.where(evenly_spaced(len(images), batches * _count(images.shape)))


def check_copies(data: ImageDataModule, model: ImageModel, trained_on: int) -> None:
    """Warn if the samples are copies. It searches no more images than the run has trained on."""
    model, (train, val) = model.on_latents(), data.examples
    if train.given is not None and len(val) == 0:
        return  # For the inputs of training, the images of training are the right answers.
    unseen = few_of(val) if len(val) else val
    samples = model.sample(min(SEARCHED, _count(model.shape)), given=unseen.inputs())
    searched = train.where(evenly_spaced(len(train), trained_on))
    found, _ = memorisation.copies(samples, unseen[:SEARCHED], searched, model)
    if warning := memorisation.warning(found):
        logging.getLogger(__name__).warning(warning)
