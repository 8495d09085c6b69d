"""A search for samples that copy training images. It compares pixels, and needs no network."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from revgen.core.devices import arithmetic
from revgen.data.prepared import evenly_spaced
from revgen.evaluation.inputs import SavedSamples
from revgen.evaluation.subsets import Images, chosen, progress
from revgen.images.model import ImageModel
from revgen.images.space import Space

COPY = 0.5
"""A sample counts as a copy if its ratio, as `neighbours` defines it, is below this."""
NEAR_DUPLICATE = 0.35
"""Training images that differ by less than this times their contrast are near-duplicates."""
COPIES_LIMIT, MOSTLY_COPIES = 0.1, 0.5
"""The share of copies may exceed that of held-out images by the first, and never the second."""
ENTRIES = 2**20
"""How many pixel values, or distances, are held in memory at a time."""
SHOWN = 16


def copies(
    samples: Any, unseen: Any, train: Images, model: ImageModel | SavedSamples
) -> tuple[dict[str, Any], tuple[np.ndarray, np.ndarray]]:
    """Search the training images for copies of the samples.

    The `unseen` images, which may be none, are the control: they match as often as the samples of
    a model that copies nothing.

    Returns:
        The `memorisation` of `scores.json`, and a pair of arrays: the samples with the lowest
        ratios, and their nearest training images.
    """
    samples = np.asarray(samples)
    space = Space(model.shape, model.values)
    with arithmetic(model.device, "float32"):
        like = torch.empty(0, dtype=torch.float32, device=model.device)
        nearest, ratios = neighbours(
            np.concatenate([samples, unseen]), train, lambda x: space.states(x, like)
        )
    of_samples, of_unseen = np.split(ratios, [len(samples)])
    shown = of_samples.argsort()[:SHOWN]
    return {
        "samples": len(samples),
        "held_out": len(unseen),
        "train": len(train),
        "copies": float((of_samples < COPY).mean()),
        "held_out_copies": float((of_unseen < COPY).sum() / max(1, len(unseen))),
        "median_ratio": float(np.median(of_samples)),
        "held_out_median_ratio": float(np.median(of_unseen)) if len(unseen) else None,
        "shown_ratios": of_samples[shown].tolist(),
    }, (samples[shown], nearest[shown])


def warning(found: dict[str, Any]) -> str | None:
    """Return a warning if the result of `copies` is beyond its limits."""
    chance = found["held_out_copies"] if found["held_out"] else COPIES_LIMIT
    if found["copies"] <= min(MOSTLY_COPIES, chance + COPIES_LIMIT):
        return None
    return (
        f"The model copies its training images, in {found['copies']:.0%} of samples. "
        "Train on more images, or for less time."
    )


def neighbours(
    images: np.ndarray, train: Images, states: Callable[[Any], Tensor]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each image's nearest training image, mirrored if that is nearer, and a ratio.

    The ratio is the distance to that neighbour, divided by the distance from the neighbour to the
    next training image that is not its near-duplicate. In a set of similar images a match must
    therefore be closer to count as a copy, and repeated training images cannot hide a copy.
    `states` turns images into the float tensors that are compared.
    """
    mean = states(train[evenly_spaced(len(train), max(16, ENTRIES // images[0].size))]).mean(0)

    def vectors(x: Any) -> Tensor:
        return (states(x) - mean).flatten(1)

    both = vectors(np.concatenate([images, images[..., ::-1]]))
    distances, rows = (
        part.view(2, -1) for part in _nearest(both, 0, train, vectors, "Nearest images")
    )
    distances, mirrored = distances.min(0)
    found = train[rows.gather(0, mirrored[None])[0].numpy()]
    x = states(found)
    contrast = (
        (x - x.mean((2, 3), True)).flatten(1).norm(dim=1).clamp(min=0.01 * x[0].numel() ** 0.5)
    )
    # What all images share, such as a coastline, does not make them near-duplicates.
    same = (NEAR_DUPLICATE * contrast.minimum(vectors(found).norm(dim=1))).maximum(contrast / 100)
    spacing = _nearest(vectors(found), same[:, None], train, vectors, "Their spacing")[0]
    spacing = torch.where(spacing.isfinite(), spacing, contrast.cpu())
    found = np.where(mirrored.view(-1, 1, 1, 1).numpy(), found[..., ::-1], found)
    return found, (distances / spacing).numpy()


def _nearest(
    queries: Tensor, beyond: Any, train: Images, vectors: Callable[[Any], Tensor], title: str
) -> tuple[Tensor, Tensor]:
    """The distance and index of each query's nearest training image at least `beyond` away."""
    best = queries.new_full((len(queries),), math.inf)
    rows, first = torch.zeros_like(best, dtype=torch.int64), 0
    batches = chosen(train, len(train), max(16, ENTRIES // max(queries.shape)))
    for batch in progress(batches, len(train), title):
        distances = torch.cdist(queries, vectors(batch))
        least, row = distances.masked_fill_(distances < beyond, math.inf).min(1)
        rows, best = torch.where(least < best, first + row, rows), best.minimum(least)
        first += len(batch)
    return best.cpu(), rows.cpu()
