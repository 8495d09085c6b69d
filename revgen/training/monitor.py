"""The diagnostics that the dashboards show of an image model in training."""

import torch

from revgen.core.diffusion import DEFAULT_STEPS
from revgen.data.image_set import Rows
from revgen.data.prepared import evenly_spaced
from revgen.evaluation.calibration import Calibration, block_names
from revgen.evaluation.display import grid
from revgen.evaluation.report import moments
from revgen.images.model import ImageModel
from revgen.training.data_interface import Diagnostics

CHECKED_PIXELS = 2**16
"""A check looks at about this many pixels, in 2 to 64 images."""
MOST_CHANNELS = 8


def diagnose(model: ImageModel, train: Rows, val: Rows) -> Diagnostics:
    """The chain from noise to samples, their channel statistics, and held-out bits and v."""
    count, given = checked_count(model.shape), few_of(train).inputs()
    states = model.states(min(4, count), given=given)
    chain = grid(states.flatten(0, 1), states.shape[1], model.values)
    found = Diagnostics({}, {"samples/chain": chain}, {})

    channels = model.shape[0]
    names = {1: ["grey"], 3: "RGB"}.get(channels, "RGBA" if model.values.alpha else range(channels))
    sources = {"samples": model.sample(count, given=given), "data": few_of(train, 8)[:]}
    for source, images in sources.items():
        for key, values in moments(images).items():
            for name, value in zip(names[:MOST_CHANNELS], values, strict=False):
                found.numbers[f"val_channels/{key}_{name}_{source}"] = value
    if len(val):
        _add_held_out(found, model, few_of(val))
    return found


def _add_held_out(found: Diagnostics, model: ImageModel, images: Rows) -> None:
    trace, calibration = model.trace(images[:], given=images.inputs()), Calibration()
    calibration.add(trace)
    names = [name.replace(" ", "_") for name in block_names(trace.z.shape[1])]
    found.numbers["val/bits_per_dim"] = float(trace.bits.sum(1).mean())
    found.numbers["val/calibration_error"] = float(calibration.kolmogorov().max())
    sigmas = model.schedule(torch.linspace(1, 0, DEFAULT_STEPS + 1)).tolist()
    for k, sigma in enumerate(sigmas, 1):
        bits = float(trace.bits[:, k].mean())
        found.numbers[f"val_by_noise_level/{names[k]}_from_{sigma:.3g}"] = bits
        found.histograms[f"val_v/{names[k]}"] = calibration.histogram()[k].numpy()


def few_of(images: Rows, multiple: int = 1) -> Rows:
    """Evenly spaced images with about `multiple` times CHECKED_PIXELS in all."""
    return images.where(evenly_spaced(len(images), multiple * checked_count(images.shape)))


def checked_count(shape: tuple[int, ...]) -> int:
    """How many images of this shape a check looks at."""
    return max(2, min(64, CHECKED_PIXELS // (shape[-2] * shape[-1])))
