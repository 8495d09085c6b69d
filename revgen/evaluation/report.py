"""All the scores of a model or of saved samples, and warnings about those beyond their limits."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from revgen.data.image_set import Rows
from revgen.errors import RevgenError
from revgen.evaluation import features, held_out, memorisation, quality, standard
from revgen.evaluation.display import visible
from revgen.evaluation.inputs import RealImages, SavedSamples
from revgen.evaluation.scoring import DEFAULT_FEATURES, Scoring
from revgen.evaluation.subsets import chosen, chosen_rows, progress
from revgen.evaluation.tasks import Task
from revgen.images.model import ImageModel
from revgen.settings import GuidanceSettings
from revgen.storage.hub import UnavailableError
from revgen.storage.output import PathLike

CPU_PIXELS, CPU_IMAGES, GPU_IMAGES = 2**21, (200, 2000), 10_000
"""These set the quick protocol's default n, so that it takes a few minutes at most."""
SEARCHED_ENTRIES, SEARCHED_IMAGES = 2**23, (16, 200)
"""These set the number of samples whose nearest training images are looked for."""
GAP_LIMIT = 0.1
"""Training images may cost this many bits per dimension less, plus three standard errors."""
FEWEST_IMAGES = 10
"""Each side of a comparison needs this many, for nearest neighbours and for ten splits."""

Generator = ImageModel | SavedSamples


@dataclass
class Report:
    """The results of an evaluation.

    Attributes:
        scores: The measured part of `scores.json`. A section that does not apply is None.
        nearest: Samples with their nearest training images, as uint8 (N, 2, C, H, W).
        task_columns: The columns of `task.png`, each as uint8 (N, C, H, W).
        per_image: The held-out images that were scored, and their `per_image.COLUMNS`.
    """

    scores: dict[str, Any] = field(default_factory=dict)
    nearest: np.ndarray | None = None
    task_columns: list[np.ndarray] | None = None
    per_image: tuple[Rows, np.ndarray] | None = None

    def __post_init__(self) -> None:
        sections = "blocks", "bits_per_dim", "calibration", "quality", "standard", "task"
        self.scores = dict.fromkeys((*sections, "memorisation", "channels")) | {"left_out": {}}


def of_model(
    model: ImageModel, data: RealImages, scoring: Scoring, cache: PathLike | None = None
) -> Report:
    """Score a model. `cache` is where the standard protocol keeps its statistics."""
    n, size = scoring.n or _default_n(model, scoring), scoring.batch_size or model.batch_size
    options = scoring.subset(GuidanceSettings) | {"seed": scoring.seed, "batch_size": size}
    task = Task(model, scoring.label, scoring.mask, scoring.factor, scoring.seed)
    report = Report()
    scores = report.scores

    def subset(rows: Rows, count: int) -> Rows:
        return next(chosen_rows(rows, min(count, len(rows)), count, scoring.seed))

    def batches(rows: Rows) -> Iterator[Rows]:
        return chosen_rows(rows, len(rows), size)

    if scoring.protocol == "standard":
        if task.name:
            raise RevgenError("protocol=standard does not apply to a model of pairs. Leave it out.")
        _add_standard(report, model, model.batches(n, **options), n, data, scoring, cache)
    else:
        reference, floor = _reference_and_floor(data)
        if task.name:  # A task is solved for held-out images, so those are the floor.
            reference, floor = floor, reference

        def draw(count: int) -> Iterator[Tensor]:
            return task.draws(batches(subset(floor, count)), options)

        _add_quality(report, model, draw, n, reference, floor, scoring, size)

    scored = subset(data.held_out, n)
    conditioned = (
        (rows[:], task.conditions(rows))
        for rows in progress(batches(scored), len(scored), "Likelihood")
    )
    likelihood, each = held_out.score(model, conditioned, scoring.steps, scoring.seed)
    scores |= likelihood
    report.per_image = scored, each

    unseen = subset(data.held_out, count := _searched_count(model, n))
    if task.name:
        scores["task"], report.task_columns = task.score(unseen, options)
    samples = model.sample(count, **options, **Task(model, scoring.label).conditions(unseen))
    _add_pixel_scores(report, model, samples, unseen, data.train)
    if data.train:
        train = subset(data.train, count)
        scores["memorisation"] |= _gap(task, train, scores["bits_per_dim"], scoring)
    scores["warnings"] = warnings(scores)
    return report


def of_samples(
    samples: SavedSamples, data: RealImages, scoring: Scoring, cache: PathLike | None = None
) -> Report:
    """Score saved samples as a model's are scored. They have no likelihood or calibration."""
    n = min(scoring.n or _default_n(samples, scoring), len(samples.rows))
    size = scoring.batch_size or max(1, SEARCHED_ENTRIES // 8 // math.prod(samples.shape))
    report = Report()

    def draw(count: int) -> Iterator[Tensor]:
        return chosen(samples.rows, count, size, scoring.seed)

    if scoring.protocol == "standard":
        _add_standard(report, samples, draw(n), n, data, scoring, cache)
    else:
        _add_quality(report, samples, draw, n, *_reference_and_floor(data), scoring, size)
    count, real = _searched_count(samples, n), data.held_out
    unseen = next(chosen_rows(real, min(count, len(real)), count, scoring.seed), real)
    _add_pixel_scores(report, samples, np.concatenate(list(draw(count))), unseen, data.train)
    report.scores["warnings"] = warnings(report.scores)
    return report


def moments(images: Any) -> dict[str, list[float]]:
    """The mean and the standard deviation of each channel, in the data's units."""
    x, axes = np.asarray(images), (0, 2, 3)
    return {"mean": x.mean(axes, np.float64).tolist(), "spread": x.std(axes, np.float64).tolist()}


def warnings(scores: dict[str, Any]) -> dict[str, str]:
    """A sentence for each score that is beyond its limit."""
    found = _calibration_warnings(scores) if scores["calibration"] else {}
    copies = scores["memorisation"]
    if copying := copies and memorisation.warning(copies):
        found["memorisation"] = copying
    elif copies and "gap" in copies and copies["gap"] > copies["gap_limit"]:
        found["memorisation"] = (
            f"The model is memorising: training images cost {copies['gap']:.2f} bits per dimension "
            f"less than held-out ones (limit {copies['gap_limit']:.2f}). Train on more images."
        )
    return found


def _calibration_warnings(scores: dict[str, Any]) -> dict[str, str]:
    found, calibration = {}, scores["calibration"]
    worst, limit = max(calibration["kolmogorov"]), calibration["kolmogorov_limit"]
    if worst > limit:
        row = scores["blocks"][calibration["kolmogorov"].index(worst)]
        found["kolmogorov"] = (
            f"In the row '{row}', v is {worst:.3f} from uniform (limit {limit:.3f})."
        )
    by_scale, limits = np.max(calibration["kolmogorov_by_scale"], 0), calibration["limit_by_scale"]
    if by_scale[i := np.argmax(by_scale - limits)] > limits[i]:
        found["kolmogorov_by_scale"] = (
            f"At the scale {calibration['scales'][i]}, v is {by_scale[i]:.3f} from uniform "
            f"(limit {limits[i]:.3f})."
        )
    # The step down to the image keeps some dependence in good models too, and sampling skips it.
    worst, limit = max(calibration["dependence_on_state"][:-1]), calibration["dependence_limit"]
    if worst > limit:
        found["dependence_on_state"] = (
            f"v depends on x': their correlation is {worst:.3f} (limit {limit:.3f})."
        )
    if found:
        cause = " The model is undertrained or overfitted, or these images are unlike its own."
        found[list(found)[-1]] += cause
    return found


def _add_standard(
    report: Report,
    generator: Generator,
    samples: Iterator[Tensor],
    n: int,
    data: RealImages,
    scoring: Scoring,
    cache: PathLike | None,
) -> None:
    channels, reference = generator.shape[0], data.standard_reference or data.held_out
    if generator.values.dtype != "uint8" or channels not in (1, 3):
        raise RevgenError(
            "protocol=standard is defined for 8-bit grey or colour images, and these are "
            f"{generator.values.summary(channels)}. Leave it out."
        )
    if min(n, len(reference)) < FEWEST_IMAGES:
        raise RevgenError(
            f"protocol=standard needs at least {FEWEST_IMAGES} samples and real images, and has "
            f"{n} and {len(reference)}."
        )
    inception = "inception" if scoring.features == DEFAULT_FEATURES else scoring.features
    networks, left_out = standard.load_networks(inception, generator.device)
    report.scores["left_out"] |= left_out
    report.scores["standard"] = standard.score(networks, samples, n, reference, cache)


def _add_quality(
    report: Report,
    generator: Generator,
    draw: Callable[[int], Iterator[Tensor]],
    n: int,
    reference: Rows,
    floor: Rows,
    scoring: Scoring,
    batch_size: int,
) -> None:
    """Compare the batches of `draw(count)` with the reference, or record why that is left out."""
    left_out, fewest = report.scores["left_out"], min(n, len(reference), len(floor))
    if scoring.features == "none":
        left_out["quality"] = "features=none."
        return
    if fewest < FEWEST_IMAGES:
        left_out["quality"] = (
            f"it needs {FEWEST_IMAGES} samples and held-out images, and has {fewest}. Raise n, "
            "or give more unseen images with data.path=FOLDER split=all."
        )
        return
    try:
        network = features.load(scoring.features, generator.shape, generator.device)
    except UnavailableError as error:
        left_out["quality"] = str(error)
        return

    def real(rows: Rows) -> quality.CountedBatches:
        return chosen(rows, min(n, len(rows)), batch_size, scoring.seed), min(n, len(rows))

    samples = draw(count := min(n, len(floor))), count
    report.scores["quality"] = quality.score(
        network, generator.values, samples, real(floor), real(reference)
    )


def _add_pixel_scores(
    report: Report, generator: Generator, samples: Any, unseen: Rows, train: Rows | None
) -> None:
    """Add each channel's statistics, and the search for copies of training images."""
    # The samples of a model of pairs belong to the held-out inputs.
    real, scores = train if train and train.given is None else unseen, report.scores
    known = next(chosen(real, min(len(samples), len(real)), len(samples)))
    scores["channels"] = {"samples": moments(samples), "data": moments(known)}
    if train:
        scores["memorisation"], pairs = memorisation.copies(samples, unseen[:], train, generator)
        report.nearest = np.stack([visible(x, generator.values) for x in pairs], 1)
    else:
        scores["left_out"]["memorisation"] = "there are no training images to compare with."


def _default_n(generator: Generator, scoring: Scoring) -> int:
    if scoring.protocol == "standard":
        return standard.SAMPLES
    if generator.device.type == "cuda":
        return GPU_IMAGES
    return int(np.clip(CPU_PIXELS // math.prod(generator.shape[1:]), *CPU_IMAGES))


def _searched_count(generator: Generator, n: int) -> int:
    return min(n, int(np.clip(SEARCHED_ENTRIES // math.prod(generator.shape), *SEARCHED_IMAGES)))


def _reference_and_floor(data: RealImages) -> tuple[Rows, Rows]:
    """The held-out and the training images, or if there are none of those, two random halves."""
    if data.train:
        return data.held_out, data.train
    first, second = np.array_split(np.random.default_rng(0).permutation(len(data.held_out)), 2)
    return data.held_out.where(np.sort(first)), data.held_out.where(np.sort(second))


def _gap(task: Task, train: Rows, unseen: dict[str, Any], scoring: Scoring) -> dict[str, float]:
    """The bits saved on training images, which show overfitting before samples are copies."""
    options = {key: getattr(scoring, key) for key in ("steps", "seed", "batch_size")}
    bits = task.model.bits_per_dim(train[:], **options, **task.conditions(train))
    error = float(bits.std(correction=0)) * math.sqrt(1 / len(bits) + 1 / unseen["images"])
    return {"gap": unseen["bound"] - float(bits.mean()), "gap_limit": GAP_LIMIT + 3 * error}
