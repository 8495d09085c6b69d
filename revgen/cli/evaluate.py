"""Score a model on images that it has not seen: likelihood, calibration, samples and copying.

Usage: revgen evaluate model=RUN [key=value ...]

  model=FOLDER        a run's folder, or a model's
  data=NAME           demo, fashion_mnist, mnist or cifar10 (data.root=FOLDER uses a copy on disk)
  data.path=FOLDER    or your own images; by default, the run's own data
  split=held_out      all evaluates every image of a set that the model has not seen
  n=2000              the most images for each score; by default it follows the device and size
  features=resnet18   or dinov2; inception, or its .pth file, for FID; none downloads nothing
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
"""

import dataclasses
import os
from typing import Any

import revgen
from revgen.cli import shared
from revgen.errors import class_index
from revgen.storage.output import unused_folder, whole_folder, write_json
from revgen.storage.runs import public_name, run_of


def run(config: dict[str, Any]) -> float:
    """Write `scores.json` and the plots, print a table, and return the bits per dimension."""
    folder = unused_folder(config["out"], "reports")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

    from revgen.evaluation import origin, report, score_plots
    from revgen.evaluation.display import beside, write_png
    from revgen.evaluation.score_table import table
    from revgen.storage import files

    keys = [field.name for field in dataclasses.fields(report.Scoring)]
    scoring = report.Scoring(**{key: config[key] for key in keys})
    model, source = shared.image_model(config), config["model"]["path"]
    class_index(scoring.label, model.classes)
    data = origin.read(model, files.find(source), config["data"], config["split"], scoring.label)
    measured, shown = report.evaluate(model, data, scoring)
    scores = {
        "revgen": revgen.__version__,
        "model": public_name(source),
        "weights": model.digest(),
        "device": str(model.device),
        "settings": dataclasses.asdict(scoring)
        | {key: public_name(x) for key in ("features", "mask") if (x := getattr(scoring, key))},
        "autoencoder": model.space.autoencoder and model.space.autoencoder.name,
        "data": {
            "source": public_name(data.source),
            "split": config["split"],
            "is_the_runs_own": data.own,
            "training_is_known": run_of(source) is not None,
        },
    } | measured

    print(table(scores))
    plots = {
        "bits.png": score_plots.bits(scores),
        "calibration.png": score_plots.calibration(scores),
    }
    if "nearest" in shown:
        plots["nearest.png"] = score_plots.nearest(scores, shown["nearest"])
    with whole_folder(folder) as scratch:
        write_json(scratch / "scores.json", scores)
        for name, figure in plots.items():
            figure.savefig(scratch / name)
        if "task" in shown:
            write_png(scratch / "task.png", beside(*shown["task"]))
    print(
        f"\nWrote scores.json, {', '.join([*plots, *['task.png'] * ('task' in shown)])} to {folder}"
    )
    return float(measured["bits_per_dim"]["bound"])
