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
from typing import Any, Literal

from revgen.cli import shared
from revgen.errors import RevgenError
from revgen.evaluation.scoring import Scoring
from revgen.schema import PathText, setting
from revgen.settings import SourceSettings


@dataclasses.dataclass
class Settings(Scoring, shared.LoadSettings):
    PARENT = "reports"
    samples: PathText | None = setting(None, "In place of a model, any generator's saved images.")
    split: Literal["held_out", "all"] = setting(
        "held_out", "all evaluates every image of a set that the model has not seen."
    )
    data: SourceSettings = dataclasses.field(default_factory=SourceSettings)


def run(settings: Settings) -> float | None:
    """Print a table and write a report. Return a model's bits, or the samples' Frechet distance."""
    folder, source, samples = settings.folder(), settings.model.path, settings.samples
    if samples is not None and source is not None:
        raise RevgenError("model= and samples= both name what to score. Give only one.")
    if samples is not None and (settings.mask, settings.factor) != (None, None):
        raise RevgenError("mask and factor set a task for a model. With samples=, leave them out.")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

    from revgen.evaluation.command import evaluate_model, evaluate_samples

    rest = vars(settings.data), settings.split, Scoring(**settings.subset(Scoring)), folder
    if samples is None:
        return _score(evaluate_model(settings.load_model(), str(source), *rest))
    return _score(evaluate_samples(samples, settings.device, *rest))


def _score(scores: dict[str, Any]) -> float | None:
    """The score for a sweep's table, from the contents of `scores.json`."""
    from revgen.cli.sweep import Score

    if bits := scores["bits_per_dim"]:  # By default, each model is scored on its own run's data.
        shape = scores["calibration"]["scales"], len(scores["channels"]["data"]["mean"])
        return Score(bits["bound"], (scores["data"]["source"], shape, scores["autoencoder"]))
    if quality := scores["quality"]:
        key = "fid" if "fid" in quality["model"] else "frechet"
        # The floor changes with the real images, their size, their number and the network.
        return Score(quality["model"][key], f"{quality['floor'][key]:.4g}")
    if standard := scores["standard"]:
        key, distance = next(iter(standard["scores"].items()))  # Inception's, if it was loaded
        return Score(distance, (key, standard["samples"], standard["shape"]))
    return None
