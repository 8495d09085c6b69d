"""What the dashboards show of an image model, beside its loss."""

import time
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer

from revgen.data.pixels import evenly
from revgen.evaluation.calibration import Calibration, block_names
from revgen.evaluation.pictures import grid
from revgen.images.model import ImageModel
from revgen.training.datamodule import ImageDataModule
from revgen.training.loggers import log_histogram, log_numbers, log_picture

MEASURED_PIXELS = 2**16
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
        start, count = time.monotonic(), _count(model.shape)
        states = model.states(min(4, count))
        log_picture(trainer, "samples/chain", grid(states.flatten(0, 1), states.shape[1]))

        metrics = {}
        real = torch.tensor(few_of(data.images.train, 8))
        for name, images in ("samples", model.sample(count)), ("data", real):
            for channel, pixels in zip(
                "RGB" if model.shape[0] == 3 else ["grey"], images.float().unbind(1), strict=True
            ):
                metrics[f"val_channels/mean_{channel}_{name}"] = float(pixels.mean())
                metrics[f"val_channels/spread_{channel}_{name}"] = float(pixels.std())
        if len(data.images.val):
            metrics |= _held_out(trainer, model, few_of(data.images.val))
        log_numbers(trainer, metrics)
        self.spent += time.monotonic() - start


def _held_out(trainer: Trainer, model: ImageModel, images: np.ndarray) -> dict[str, float]:
    trace, calibration = model.trace(images), Calibration()
    calibration.add(trace)
    names = [name.replace(" ", "_") for name in block_names(trace.z.shape[1])]
    metrics = {"val/bits_per_dim": float(trace.bits.sum(1).mean())}
    metrics["val/calibration_error"] = float(calibration.kolmogorov().max())
    levels = [step.conditioner.diffusion.t for step in reversed(model.chain(exact=True).steps)]
    for k, level in enumerate(levels, 1):
        metrics[f"val_by_noise_level/{names[k]}_from_{level:.3g}"] = float(trace.bits[:, k].mean())
        log_histogram(trainer, f"val_v/{names[k]}", calibration.histogram()[k].numpy())
    return metrics


def _count(shape: tuple[int, ...]) -> int:
    return max(2, min(64, MEASURED_PIXELS // (shape[-2] * shape[-1])))


def few_of(images: Any, batches: int = 1) -> np.ndarray:
    """The same few images each time, from all over the set."""
    return images[evenly(len(images), batches * _count(images.shape))]
