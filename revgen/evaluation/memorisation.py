"""Whether samples copy training images, judged in pixels so that it needs no network."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from revgen.evaluation.batches import Images, chosen, progress

COPY = 0.5
"""Below this ratio, a sample is nearer to its neighbour than to any other training image."""
ENTRIES = 2**20
"""Of the training images, and of their distances, that are held at a time."""


class Neighbours(NamedTuple):
    """The nearest training image to each of some images.

    Attributes:
        images: uint8 (N, C, H, W), mirrored where that is nearer.
        ratios: The distance to it, over the distance from it to the next training image. A set
            with many similar images thus needs a closer match to count as copied.
    """

    images: Tensor
    ratios: Tensor


def neighbours(images: Tensor, train: Images, device: torch.device) -> Neighbours:
    """Search all of `train`, a batch at a time, for uint8 images (N, C, H, W)."""
    both = torch.cat([images, images.flip(-1)]).to(device)
    distances, rows = (part.view(2, -1) for part in _nearest(both, train, "Nearest images"))
    distances, mirrored = distances.min(0)
    found = torch.tensor(train[rows.gather(0, mirrored[None])[0].numpy()])
    spacing = _nearest(found.to(device), train, "Their spacing", distinct=True)[0]
    shown = torch.where(mirrored.bool().view(-1, 1, 1, 1), found.flip(-1), found)
    return Neighbours(shown, distances / spacing)


def _nearest(
    images: Tensor, train: Images, title: str, distinct: bool = False
) -> tuple[Tensor, Tensor]:
    """The distance and row of each image's nearest one. `distinct` passes over its duplicates."""
    queries = images.flatten(1).double()  # Sums of products of bytes are exact in float64.
    best = queries.new_full((len(queries),), math.inf)
    rows, first = torch.zeros_like(best, dtype=torch.int64), 0
    batches = chosen(train, len(train), max(16, ENTRIES // max(queries.shape)))
    for batch in progress(batches, len(train), title):
        distances = torch.cdist(queries, batch.flatten(1).to(queries))
        if distinct:
            distances.masked_fill_(distances == 0, math.inf)
        least, row = distances.min(1)
        rows, best = torch.where(least < best, first + row, rows), best.minimum(least)
        first += len(batch)
    return best.cpu(), rows.cpu()
