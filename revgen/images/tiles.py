"""Drawing what is missing of pictures of any size, on overlapping tiles of the model's size.

The middles of the tiles cover a picture without overlap, and each tile draws only its middle. Its
margin shows it what is known around that, or what its neighbours drew, so no seam forms. Tiles take
turns like the four colours of a chequerboard, so that those of one turn can share a batch.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from revgen.core import noise, normal
from revgen.images.conditions import Conditions
from revgen.images.masks import margin
from revgen.images.sampling import Sampling
from revgen.images.uses import draw
from revgen.networks.interface import NOTHING_KNOWN

STREAMS_OF_A_TILE = 2**32
"""Tile t of picture i draws from stream t times this plus i, so one tile is one plain sample."""


class Span(NamedTuple):
    """A tile along one axis: all of it and its middle in the picture, and its middle in itself."""

    whole: slice
    middle: slice
    inner: slice


class Job(NamedTuple):
    """One tile of one picture."""

    tile: int
    picture: int
    down: Span
    across: Span


def spans(length: int, side: int, factor: int) -> list[Span]:
    """The tiles along an axis that is `side` plus a multiple of `factor` long."""
    edge = margin(side, factor)
    step = max(factor, (side - 2 * edge) // factor * factor)
    starts = [*range(0, length - side, step), length - side]
    cuts = [0, *(start + edge + step for start in starts[:-1]), length]
    return [
        Span(slice(start, start + side), slice(a, b), slice(a - start, b - start))
        for start, (a, b) in zip(starts, itertools.pairwise(cuts), strict=True)
    ]


def complete(
    whole: Conditions,
    sampling: Sampling,
    factor: int,
    seed: int,
    first: int,
    draws: int,
    batch_size: int | None,
) -> Tensor:
    """The pictures of `whole`, which has a row for each, with all that is missing drawn.

    `factor` is the side of the blocks whose means are known, or 1 if there are none. Each input has
    `draws` pictures in a row, and every second one takes the noise of the one before, mirrored.
    """
    assert whole.known is not None
    assert whole.missing is not None
    model, size = whole.model, whole.known.shape[2:]
    sides = model.shape[1:]
    room = [max(side - n, (side - n) % factor) for n, side in zip(size, sides, strict=True)]

    def padded(x: Tensor) -> np.ndarray:
        return np.pad(x.numpy(), ((0, 0), (0, 0), (0, room[0]), (0, room[1])), "edge")

    pictures, missing = padded(whole.known), padded(whole.missing)
    given = None if whole.given is None else padded(whole.given)
    axes = [spans(n, side, factor) for n, side in zip(pictures.shape[2:], sides, strict=True)]
    shape = model.noise_shape(sampling.steps, sampling.exact)

    def inputs(jobs: list[Job]) -> tuple[list[tuple[int, int]], Conditions]:
        def cut(x: np.ndarray) -> Tensor:
            tiles = [x[job.picture, :, job.down.whole, job.across.whole] for job in jobs]
            return torch.from_numpy(np.stack(tiles))

        labels = None if whole.labels is None else whole.labels[[job.picture for job in jobs]]
        streams = [
            (job.tile * STREAMS_OF_A_TILE + first + job.picture, job.picture % draws % 2)
            for job in jobs
        ]
        paired = None if given is None else cut(given)
        return streams, Conditions(model, labels, paired, cut(pictures), cut(missing))

    def z(streams: list[tuple[int, int]]) -> Tensor:
        numbers, mirrored = np.array(streams).T
        distinct, places = np.unique(numbers - mirrored, return_inverse=True)
        runs = [noise.uniform(seed, run, shape, model.device) for run in _runs(distinct.tolist())]
        found = normal.quantile(torch.cat(runs))[torch.from_numpy(places)]
        return found * found.new_tensor(1 - 2 * mirrored).view(-1, 1, 1, 1, 1)

    turns = itertools.cycle(itertools.product((0, 1), repeat=2))
    # A tile waits until it sees something, unless it has an input or no margin to see with.
    is_free = given is not None or not all(margin(side, factor) for side in sides)
    while missing.any():
        if not (jobs := list(_ready(missing, axes, next(turns), is_free))):
            continue
        # All are cut before any is drawn, so that no tile sees another of its own turn.
        parts = [inputs(jobs[part]) for part in model.parts(len(jobs), batch_size)]
        batches = draw(model, sampling, ((z(streams), tiles) for streams, tiles in parts))
        drawn = itertools.chain.from_iterable(x.numpy() for x in batches)
        for (_, picture, down, across), tile in zip(jobs, drawn, strict=True):
            pictures[picture, :, down.middle, across.middle] = tile[:, down.inner, across.inner]
            missing[picture, :, down.middle, across.middle] = 0
    return torch.from_numpy(np.ascontiguousarray(pictures[..., : size[0], : size[1]]))


def _ready(
    missing: np.ndarray, axes: list[list[Span]], turn: tuple[int, ...], is_free: bool
) -> Iterator[Job]:
    """This turn's tiles that lack something and see something, so holes fill from their rims."""
    are_free = is_free | (missing.min((1, 2, 3)) == NOTHING_KNOWN)
    rows, columns = (list(enumerate(axis))[i::2] for axis, i in zip(axes, turn, strict=True))
    for i, down in rows:
        for j, across in columns if missing[:, 0, down.middle].any() else ():
            if (lacks := missing[:, 0, down.middle, across.middle].any((1, 2))).any():
                sees = missing[:, 0, down.whole, across.whole].min((1, 2)) < NOTHING_KNOWN
                for picture in np.flatnonzero(lacks & (sees | are_free)).tolist():
                    yield Job(i * len(axes[1]) + j, picture, down, across)


def _runs(numbers: list[int]) -> Iterator[range]:
    """The numbers, as runs of consecutive ones."""
    for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        found = [number for _, number in run]
        yield range(found[0], found[-1] + 1)
