"""Every score of an image model, and what they give cause to warn of."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from revgen.core import noise
from revgen.data.images import Rows
from revgen.errors import check_integer
from revgen.evaluation import features, held_out, memorisation
from revgen.evaluation.batches import chosen, progress
from revgen.evaluation.origin import Evidence
from revgen.images.model import ImageModel
from revgen.images.sampling import Sampling

CPU_PIXELS, CPU_IMAGES, GPU_IMAGES = 2**21, (200, 2000), 10_000
"""The default n: a few minutes' work, at most."""
SEARCHED_ENTRIES, SEARCHED_IMAGES = 2**23, (16, 200)
"""How many samples have their nearest training images looked for."""
COPIES_LIMIT = 0.1
"""How much more often than held-out images the samples may match training images."""
GAP_LIMIT = 0.1
"""How many bits per dimension better training images may score, beside three standard errors."""
FEWEST = 10
"""Images on each side. Precision and recall measure to the third nearest neighbour."""
SHOWN = 16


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

    def __post_init__(self) -> None:
        self.guidance = Sampling(
            self.steps, self.guidance, label=self.label, class_guidance=self.class_guidance
        ).guidance
        self.features = "none" if self.features is None else str(self.features)
        check_integer("seed", self.seed, 0, noise.MAX_KEY)
        for key in ("n", "batch_size"):
            if getattr(self, key) is not None:
                check_integer(key, getattr(self, key), 1)


def evaluate(
    model: ImageModel, data: Evidence, scoring: Scoring
) -> tuple[dict[str, Any], Tensor | None]:
    """The scores, and some samples (pairs, 2, C, H, W) beside their nearest training images."""
    n, size = scoring.n or default_count(model), scoring.batch_size or model.batch_size
    keys = "steps", "guidance", "seed", "label", "class_guidance"
    options: dict[str, Any] = {key: getattr(scoring, key) for key in keys} | {"batch_size": size}
    left_out, network, pairs = {}, None, None
    reference, real = (data.held_out, data.train) if data.train else _halves(data.held_out)
    if scoring.features == "none":
        left_out["quality"] = "features=none."
    elif (fewest := min(n, len(reference), len(real))) < FEWEST:
        left_out["quality"] = (
            f"it needs {FEWEST} samples and held-out images, and has {fewest}. Raise n, or "
            "give more unseen images with data.path=FOLDER split=all."
        )
    else:
        try:
            network = features.load(scoring.features, model.shape, model.device)
        except features.UnavailableError as error:
            left_out["quality"] = str(error)

    count = min(n, len(data.held_out))
    batches = progress(chosen(data.held_out, count, size, scoring.seed), count, "Likelihood")
    scores = held_out.measure(model, batches, scoring.steps, scoring.seed, scoring.label)
    scores |= {"quality": None, "memorisation": None}
    if network:
        from revgen.evaluation import quality  # torch-fidelity takes two seconds to import.

        drawn, count = min(n, len(real)), min(n, len(reference))
        scores["quality"] = quality.measure(
            network,
            (model.batches(drawn, **options), drawn),
            (chosen(real, drawn, size, scoring.seed), drawn),
            (chosen(reference, count, size, scoring.seed), count),
        )
    if data.train:
        count = min(n, int(np.clip(SEARCHED_ENTRIES // math.prod(model.shape), *SEARCHED_IMAGES)))
        unseen = next(chosen(data.held_out, min(count, len(data.held_out)), count, scoring.seed))
        samples = model.sample(count, **options)
        scores["memorisation"], pairs = _memorisation(samples, unseen, data.train, model.device)
        scores["memorisation"] |= _gap(model, data.train, count, scores["bits_per_dim"], scoring)
    else:
        left_out["memorisation"] = "there are no training images to compare with."
    return scores | {"left_out": left_out, "warnings": warnings(scores)}, pairs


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
    if copies and copies["copies"] > copies["held_out_copies"] + COPIES_LIMIT:
        found["memorisation"] = (
            f"The model copies its training images, in {copies['copies']:.0%} of samples. "
            "Train on more images, or for less time."
        )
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
    model: ImageModel, train: Rows, n: int, unseen: dict[str, Any], scoring: Scoring
) -> dict[str, float]:
    """The bound on training images falls below that on unseen ones before samples are copies."""
    images = next(chosen(train, min(n, len(train)), n, scoring.seed))
    keys = "steps", "seed", "label", "batch_size"
    bits = model.bits_per_dim(images, **{key: getattr(scoring, key) for key in keys})
    error = float(bits.std(correction=0)) * math.sqrt(1 / len(bits) + 1 / unseen["images"])
    return {"gap": unseen["bound"] - float(bits.mean()), "gap_limit": GAP_LIMIT + 3 * error}


def _memorisation(
    samples: Tensor, unseen: Tensor, train: Rows, device: torch.device
) -> tuple[dict[str, Any], Tensor]:
    """Held-out images are searched for too: they match as often as a model that copies nothing."""
    nearest, ratios = memorisation.neighbours(torch.cat([samples, unseen]), train, device)
    of_samples, of_unseen = ratios.split([len(samples), len(unseen)])
    shown = of_samples.argsort()[:SHOWN]
    return {
        "samples": len(samples),
        "held_out": len(unseen),
        "train": len(train),
        "copies": float((of_samples < memorisation.COPY).double().mean()),
        "held_out_copies": float((of_unseen < memorisation.COPY).double().mean()),
        "median_ratio": float(of_samples.quantile(0.5)),
        "held_out_median_ratio": float(of_unseen.quantile(0.5)),
        "shown_ratios": of_samples[shown].tolist(),
    }, torch.stack([samples[shown], nearest[shown]], 1)
