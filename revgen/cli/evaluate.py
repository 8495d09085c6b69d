"""Score a model on images that it has not seen: likelihood, calibration, samples and copying.

Usage: revgen evaluate model=RUN [key=value ...]

Without data= or data.path=, it uses the run's own data. Guidance applies to the samples, and not to
the likelihood or the calibration. A model of pairs is also scored on its task.

Examples:
  revgen evaluate model=runs/photos
  revgen evaluate model=runs/photos data.path=~/new_photos split=all
  revgen evaluate samples=~/generated data=cifar10 protocol=standard
"""

import dataclasses
import os
from typing import Literal

from revgen.cli import shared
from revgen.errors import RevgenError
from revgen.schema import NameText, PathText, setting
from revgen.settings import GuidanceSettings, SourceSettings


@dataclasses.dataclass
class Settings(GuidanceSettings, shared.SeedSettings, shared.BatchSettings):
    PARENT = "reports"
    samples: PathText | None = setting(None, "In place of a model, any generator's saved images.")
    protocol: Literal["quick", "standard"] = setting(
        "quick", "standard gives FID, Inception score and FD-DINOv2 of 50,000 samples."
    )
    split: Literal["held_out", "all"] = setting(
        "held_out", "all evaluates every image of a set that the model has not seen."
    )
    n: int | None = setting(
        None, "The most images for each score. By default chosen for the device and the size.", 1
    )
    features: NameText | None = setting(
        "resnet18", "Or dinov2, dinov2_large, inception or its .pth file. none downloads nothing."
    )
    label: NameText | None = setting(None, "Score one class, against its own images.")
    mask: NameText | None = setting(None, "Score inpainting: centre, strokes, or a mask's file.")
    factor: Literal[2, 4, 8] | None = setting(None, "Score upscaling by this factor.")
    data: SourceSettings = dataclasses.field(default_factory=SourceSettings)


def run(settings: Settings) -> float | None:
    """Print a table and write a report. For a model, return the bits per dimension."""
    folder, source = settings.folder(), settings.model.path
    if source is not None and settings.samples is not None:
        raise RevgenError("model= and samples= both name what to score. Give only one.")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

    from revgen.evaluation.command import evaluate_model, evaluate_samples
    from revgen.evaluation.report import Scoring

    rest = vars(settings.data), settings.split, Scoring(**settings.subset(Scoring)), folder
    if settings.samples is not None:
        evaluate_samples(settings.samples, settings.device, *rest)
        return None
    return float(evaluate_model(settings.load_model(), str(source), *rest)["bits_per_dim"]["bound"])
