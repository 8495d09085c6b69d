"""Inpaints and upscales images of any size, in overlapping tiles of the model's size.

The middles of the tiles cover the image without overlap, and each tile keeps only its middle. Its
margin shows it the known pixels around that, or what its neighbours generated, so no seam forms.
Tiles run in four phases, by whether their row and column are even or odd. Tiles of one phase are
never neighbours, so they can share a batch.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from revgen.core import noise, normal
from revgen.images.conditions import UserConditions
from revgen.images.inference import draw
from revgen.images.masks import margin
from revgen.images.sampling import Sampling
from revgen.networks.interface import NOTHING_KNOWN

STREAMS_OF_A_TILE = 2**32
"""Tile t of image i uses random stream t * this + i, so a lone tile is an ordinary sample."""


class Span(NamedTuple):
    """The position of a tile along one axis.

    Attributes:
        whole: The whole tile, in the image's coordinates.
        middle: The part that is kept, in the image's coordinates.
        inner: The same part, in the tile's coordinates.
    """

    whole: slice
    middle: slice
    inner: slice


class Job(NamedTuple):
    """One tile of one image."""

    tile: int
    image: int
    down: Span
    across: Span


def spans(length: int, side: int, factor: int) -> list[Span]:
    """Lay out tiles along one axis, whose `length` must be `side` plus a multiple of `factor`."""
    edge = margin(side, factor)
    stride = max(factor, (side - 2 * edge) // factor * factor)
    starts = [*range(0, length - side, stride), length - side]
    cuts = [0, *(start + edge + stride for start in starts[:-1]), length]
    return [
        Span(slice(start, start + side), slice(a, b), slice(a - start, b - start))
        for start, (a, b) in zip(starts, itertools.pairwise(cuts), strict=True)
    ]


def complete(
    whole: UserConditions,
    sampling: Sampling,
    factor: int,
    seed: int,
    first: int,
    draws: int,
    batch_size: int | None,
) -> Tensor:
    """Generate all that is missing from the images of `whole`, which has a row for each.

    `factor` is the upscaling factor, or 1 for inpainting. Each input occupies `draws` consecutive
    rows. They form antithetic pairs: every second row uses the negated noise of the row before.
    """
    assert whole.known is not None
    assert whole.missing is not None
    model, size = whole.model, whole.known.shape[2:]
    sides = model.shape[1:]
    padding = [max(side - n, (side - n) % factor) for n, side in zip(size, sides, strict=True)]

    def padded(x: Tensor) -> np.ndarray:
        return np.pad(x.numpy(), ((0, 0), (0, 0), (0, padding[0]), (0, padding[1])), "edge")

    images, missing = padded(whole.known), padded(whole.missing)
    given = None if whole.given is None else padded(whole.given)
    axes = [spans(n, side, factor) for n, side in zip(images.shape[2:], sides, strict=True)]
    shape = model.noise_shape(sampling.steps, sampling.exact)

    def inputs(jobs: list[Job]) -> tuple[list[tuple[int, int]], UserConditions]:
        def cut(x: np.ndarray) -> Tensor:
            tiles = [x[job.image, :, job.down.whole, job.across.whole] for job in jobs]
            return torch.from_numpy(np.stack(tiles))

        labels = None if whole.labels is None else whole.labels[[job.image for job in jobs]]
        streams = [
            (job.tile * STREAMS_OF_A_TILE + first + job.image, job.image % draws % 2)
            for job in jobs
        ]
        paired = None if given is None else cut(given)
        return streams, UserConditions(model, labels, paired, cut(images), cut(missing))

    def z(streams: list[tuple[int, int]]) -> Tensor:
        numbers, mirrored = np.array(streams).T
        distinct, places = np.unique(numbers - mirrored, return_inverse=True)
        runs = [noise.uniform(seed, run, shape, model.device) for run in _runs(distinct.tolist())]
        found = normal.quantile(torch.cat(runs))[torch.from_numpy(places)]
        return found * found.new_tensor(1 - 2 * mirrored).view(-1, 1, 1, 1, 1)

    phases = itertools.cycle(itertools.product((0, 1), repeat=2))
    # A tile waits until it can see some known pixel, unless it has a paired input or no margin.
    may_start = given is not None or not all(margin(side, factor) for side in sides)
    while missing.any():
        if not (jobs := list(_ready(missing, axes, next(phases), may_start))):
            continue
        # Cut all the tiles before generating any, so that results do not depend on the batch size.
        parts = [inputs(jobs[part]) for part in model.batch_slices(len(jobs), batch_size)]
        batches = draw(model, sampling, ((z(streams), tiles) for streams, tiles in parts))
        drawn = itertools.chain.from_iterable(x.numpy() for x in batches)
        for (_, image, down, across), tile in zip(jobs, drawn, strict=True):
            images[image, :, down.middle, across.middle] = tile[:, down.inner, across.inner]
            missing[image, :, down.middle, across.middle] = 0
    return torch.from_numpy(np.ascontiguousarray(images[..., : size[0], : size[1]]))


def _ready(
    missing: np.ndarray, axes: list[list[Span]], phase: tuple[int, ...], may_start: bool
) -> Iterator[Job]:
    """Yield this phase's incomplete tiles that see a known pixel, so that holes fill inwards."""
    starts_anyway = may_start | (missing.min((1, 2, 3)) == NOTHING_KNOWN)
    rows, columns = (list(enumerate(axis))[i::2] for axis, i in zip(axes, phase, strict=True))
    for i, down in rows:
        for j, across in columns if missing[:, 0, down.middle].any() else ():
            if (lacks := missing[:, 0, down.middle, across.middle].any((1, 2))).any():
                sees = missing[:, 0, down.whole, across.whole].min((1, 2)) < NOTHING_KNOWN
                for image in np.flatnonzero(lacks & (sees | starts_anyway)).tolist():
                    yield Job(i * len(axes[1]) + j, image, down, across)


def _runs(numbers: list[int]) -> Iterator[range]:
    """Split sorted integers into ranges of consecutive ones."""
    for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        found = [number for _, number in run]
        yield range(found[0], found[-1] + 1)
