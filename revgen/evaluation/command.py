"""One evaluation from start to end: read the images, score them, and write the report's folder."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import revgen
from revgen.core.devices import choose_device
from revgen.errors import class_index
from revgen.evaluation import inputs, per_image, report, score_plots
from revgen.evaluation.display import beside, write_png
from revgen.evaluation.report import Report
from revgen.evaluation.score_table import table
from revgen.evaluation.scoring import Scoring
from revgen.images.model import ImageModel
from revgen.images.sampling import Sampling
from revgen.settings import GuidanceSettings
from revgen.storage.output import cache_folder, whole_folder, write_json
from revgen.storage.runs import public_name, run_of


def evaluate_model(
    model: ImageModel, source: str, data: dict[str, Any], split: str, scoring: Scoring, out: Path
) -> dict[str, Any]:
    """Score the model that was loaded from `source`, and return the contents of `scores.json`.

    Args:
        data: The `data` keys. If they name no images, those of the model's run are used.
        split: "held_out" or "all".
        out: A new or empty folder for the report.
    """
    class_index(scoring.label, model.classes)
    sampling = Sampling(**scoring.subset(GuidanceSettings))
    scoring = dataclasses.replace(scoring, **sampling.resolved(model))
    real = inputs.for_model(model, source, data, split, scoring.label)
    header = _header(real, split, scoring, str(model.device))
    header["data"]["training_is_known"] = run_of(source) is not None
    header |= {
        "model": public_name(source),
        "weights": model.digest(),
        "autoencoder": model.space.autoencoder and model.space.autoencoder.name,
    }
    return _publish(header, report.of_model(model, real, scoring, data.get("cache")), real, out)


def evaluate_samples(
    source: str, device: str | None, data: dict[str, Any], split: str, scoring: Scoring, out: Path
) -> dict[str, Any]:
    """Score the images that any generator has saved at `source`, as `evaluate_model` does."""
    # The decoded samples may be large, and the system's temporary folder may be held in memory.
    (cache := cache_folder(data.get("cache"))).mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache, ignore_cleanup_errors=True) as scratch:
        samples, real = inputs.for_samples(
            source, data, split, scoring.label, choose_device(device), Path(scratch)
        )
        results = report.of_samples(samples, real, scoring, cache)
    header = _header(real, split, scoring, str(samples.device))
    header["samples"] = public_name(source)
    header["settings"] |= dict.fromkeys(scoring.subset(GuidanceSettings))
    return _publish(header, results, real, out)


def _header(real: inputs.RealImages, split: str, scoring: Scoring, device: str) -> dict[str, Any]:
    """The part of `scores.json` that says what was scored, without the user's private paths."""
    paths = {key: public_name(x) for key in ("features", "mask") if (x := getattr(scoring, key))}
    return {
        "revgen": revgen.__version__,
        **dict.fromkeys(("model", "weights", "samples", "autoencoder")),
        "device": device,
        "settings": dataclasses.asdict(scoring) | paths,
        "data": {
            "source": public_name(real.source),
            "split": split,
            "is_the_runs_own": real.is_runs_own,
            "training_is_known": False,
        },
    }


def _publish(
    header: dict[str, Any], results: Report, real: inputs.RealImages, out: Path
) -> dict[str, Any]:
    """Print the table, and write the report's files."""
    print(table(scores := header | results.scores))
    with whole_folder(out) as scratch:
        write_json(scratch / "scores.json", scores)
        if results.per_image is not None:
            per_image.write_csv(scratch / "images.csv", real, *results.per_image)
            score_plots.bits(scores).savefig(scratch / "bits.png")
            score_plots.calibration(scores).savefig(scratch / "calibration.png")
        if results.nearest is not None:
            score_plots.nearest(scores, results.nearest).savefig(scratch / "nearest.png")
        if results.task_columns is not None:
            write_png(scratch / "task.png", beside(*results.task_columns))
        names = sorted(path.name for path in scratch.iterdir())
    print(f"\nWrote {', '.join(names)} to {out}")
    return scores
