"""Score a model on images that it has not seen: likelihood, calibration, samples and copying.

Usage: revgen evaluate model=RUN [key=value ...]

  model=FOLDER        a run's folder, or a model's
  samples=FOLDER      in place of a model, images that any generator has saved
  protocol=quick      standard gives FID, Inception score and FD-DINOv2 of 50,000 samples
  data=NAME           demo, fashion_mnist, mnist or cifar10 (data.root=FOLDER uses a copy on disk)
  data.path=FOLDER    or your own images; by default, the run's own data
  split=held_out      all evaluates every image of a set that the model has not seen
  n=2000              the most images for each score; by default it follows the device and size
  features=resnet18   or dinov2, dinov2_large, inception or its .pth file; none downloads nothing
  steps=4             network passes
  guidance=1.5        of the samples; likelihood and calibration have none
  label=NAME          score one class, against its own images
  class_guidance=0    of the samples, towards that class
  mask=centre         score inpainting; or strokes, or a mask's file
  factor=4            score upscaling by 2, 4 or 8; a model of pairs is scored on its task anyway
  seed=0              for the choice of images, their noise and the samples
  device=cpu          or cuda; by default a GPU, if there is one
  batch_size=100      by default it follows the device and the size
  out=FOLDER          new or empty; by default a new folder under reports/

Examples:
  revgen evaluate model=runs/photos
  revgen evaluate model=runs/photos data.path=~/new_photos split=all
  revgen evaluate samples=~/generated data=cifar10 protocol=standard
"""

import dataclasses
import os
from typing import Any

from revgen.cli import shared
from revgen.errors import RevgenError
from revgen.storage.output import unused_folder


def run(config: dict[str, Any]) -> float | None:
    """Print a table and write a report. For a model, return the bits per dimension."""
    folder = unused_folder(config["out"], "reports")
    source, samples = config["model"]["path"], config["samples"]
    if source is not None and samples is not None:
        raise RevgenError("model= and samples= both name what to score. Give only one.")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

    from revgen.evaluation.command import evaluate_model, evaluate_samples
    from revgen.evaluation.report import Scoring

    scoring = Scoring(**{field.name: config[field.name] for field in dataclasses.fields(Scoring)})
    rest = config["data"], config["split"], scoring, folder
    if samples is not None:
        evaluate_samples(str(samples), config["device"], *rest)
        return None
    return float(evaluate_model(shared.image_model(config), source, *rest)["bits_per_dim"]["bound"])
