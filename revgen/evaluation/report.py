"""Every score of an image model, and what they give cause to warn of."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from revgen.core import noise
from revgen.data.image_set import Rows
from revgen.errors import check_integer
from revgen.evaluation import features, held_out, memorisation
from revgen.evaluation.display import visible
from revgen.evaluation.origin import Evidence
from revgen.evaluation.subsets import chosen, chosen_rows, progress
from revgen.evaluation.tasks import Task
from revgen.images.model import ImageModel
from revgen.images.sampling import Sampling
from revgen.storage.hub import UnavailableError

CPU_PIXELS, CPU_IMAGES, GPU_IMAGES = 2**21, (200, 2000), 10_000
"""The default n: a few minutes' work, at most."""
SEARCHED_ENTRIES, SEARCHED_IMAGES = 2**23, (16, 200)
"""How many samples have their nearest training images looked for."""
GAP_LIMIT = 0.1
"""How many bits per dimension better training images may score, beside three standard errors."""
FEWEST = 10
"""Images on each side. Precision and recall measure to the third nearest neighbour."""


@dataclass
class Scoring:
    """What to measure. `n` and `batch_size` follow the device and the size unless they are set."""

    steps: int
    guidance: float | None
    seed: int
    n: int | None
    batch_size: int | None
    features: str
    label: str | None = None
    class_guidance: float = 0.0
    mask: str | None = None
    factor: int | None = None

    def __post_init__(self) -> None:
        self.guidance = Sampling(
            self.steps, self.guidance, class_guidance=self.class_guidance
        ).guidance
        self.features = "none" if self.features is None else str(self.features)
        check_integer("seed", self.seed, 0, noise.MAX_KEY)
        for key in ("n", "batch_size"):
            if getattr(self, key) is not None:
                check_integer(key, getattr(self, key), 1)


def evaluate(
    model: ImageModel, data: Evidence, scoring: Scoring
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The scores, and `visible` images to show: the "nearest" pairs, and the "task" in columns."""
    n, size = scoring.n or default_count(model), scoring.batch_size or model.batch_size
    keys = "steps", "guidance", "class_guidance", "seed"
    options: dict[str, Any] = {key: getattr(scoring, key) for key in keys} | {"batch_size": size}
    task = Task(model, scoring.label, scoring.mask, scoring.factor, scoring.seed)
    reference, real = (data.held_out, data.train) if data.train else _halves(data.held_out)
    network, left_out = _network(model, scoring, min(n, len(reference), len(real)))
    shown: dict[str, Any] = {}

    def some(rows: Rows, count: int) -> Iterator[Rows]:
        return chosen_rows(rows, min(count, len(rows)), size, scoring.seed)

    def source(rows: Rows, count: int) -> Any:
        return chosen(rows, count, size, scoring.seed), count

    batches = progress(some(data.held_out, n), min(n, len(data.held_out)), "Likelihood")
    conditioned = ((rows[:], task.conditions(rows)) for rows in batches)
    scores = held_out.measure(model, conditioned, scoring.steps, scoring.seed)
    scores |= {"quality": None, "task": None, "memorisation": None}
    if network:
        from revgen.evaluation import quality  # torch-fidelity takes two seconds to import.

        # A task's draws are of held-out images, so it is those that they are to equal.
        floor, target = (reference, real) if task.name else (real, reference)
        count = min(n, len(floor))
        drawn = task.draws(some(floor, count), options), count
        sources = source(floor, count), source(target, min(n, len(target)))
        scores["quality"] = quality.measure(network, model.values, drawn, *sources)
    count = min(n, int(np.clip(SEARCHED_ENTRIES // math.prod(model.shape), *SEARCHED_IMAGES)))
    unseen = next(chosen_rows(data.held_out, min(count, len(data.held_out)), count, scoring.seed))
    if task.name:
        scores["task"], shown["task"] = task.measure(unseen, options)
    plain = Task(model, scoring.label)
    samples = model.sample(count, **options, **plain.conditions(unseen))
    known = next(chosen(data.train or unseen, min(count, len(data.train or unseen)), count))
    scores["channels"] = {"samples": moments(samples), "data": moments(known)}
    if data.train:
        scores["memorisation"], pairs = memorisation.copies(samples, unseen[:], data.train, model)
        shown["nearest"] = np.stack([visible(x, model.values) for x in pairs], 1)
        scores["memorisation"] |= _gap(task, data.train, count, scores["bits_per_dim"], scoring)
    else:
        left_out["memorisation"] = "there are no training images to compare with."
    return scores | {"left_out": left_out, "warnings": warnings(scores)}, shown


def moments(images: Any) -> dict[str, list[float]]:
    """The mean and the standard deviation of each channel, in the data's units."""
    x, axes = np.asarray(images), (0, 2, 3)
    return {"mean": x.mean(axes, np.float64).tolist(), "spread": x.std(axes, np.float64).tolist()}


def _network(
    model: ImageModel, scoring: Scoring, fewest: int
) -> tuple[features.Network | None, dict[str, str]]:
    """The network that judges samples, or else why they are not judged."""
    if scoring.features == "none":
        return None, {"quality": "features=none."}
    if fewest < FEWEST:
        return None, {
            "quality": f"it needs {FEWEST} samples and held-out images, and has {fewest}. Raise n, "
            "or give more unseen images with data.path=FOLDER split=all."
        }
    try:
        return features.load(scoring.features, model.shape, model.device), {}
    except UnavailableError as error:
        return None, {"quality": str(error)}


def default_count(model: ImageModel) -> int:
    """How many images to evaluate."""
    if model.device.type == "cuda":
        return GPU_IMAGES
    return int(np.clip(CPU_PIXELS // math.prod(model.shape[1:]), *CPU_IMAGES))


def warnings(scores: dict[str, Any]) -> dict[str, str]:
    """A sentence for each score that is beyond its limit."""
    found, calibration, copies = {}, scores["calibration"], scores["memorisation"]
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
    if copying := copies and memorisation.warning(copies):
        found["memorisation"] = copying
    elif copies and copies["gap"] > copies["gap_limit"]:
        found["memorisation"] = (
            f"The model is memorising: training images cost {copies['gap']:.2f} bits per dimension "
            f"less than held-out ones (limit {copies['gap_limit']:.2f}). Train on more images."
        )
    return found


def _halves(images: Rows) -> tuple[Rows, Rows]:
    first, second = np.array_split(np.random.default_rng(0).permutation(len(images)), 2)
    return images.where(np.sort(first)), images.where(np.sort(second))


def _gap(
    task: Task, train: Rows, n: int, unseen: dict[str, Any], scoring: Scoring
) -> dict[str, float]:
    """The bound on training images falls below that on unseen ones before samples are copies."""
    rows = next(chosen_rows(train, min(n, len(train)), n, scoring.seed))
    options = {key: getattr(scoring, key) for key in ("steps", "seed", "batch_size")}
    bits = task.model.bits_per_dim(rows[:], **options, **task.conditions(rows))
    error = float(bits.std(correction=0)) * math.sqrt(1 / len(bits) + 1 / unseen["images"])
    return {"gap": unseen["bound"] - float(bits.mean()), "gap_limit": GAP_LIMIT + 3 * error}
