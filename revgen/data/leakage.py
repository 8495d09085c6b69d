"""Keeping images that a model was trained on out of its held-out scores.

A run records the digests of its held-out images and of its training images, including those of any
run that it fine-tunes. The digests are stored in the run's folder and not in the model, so a shared
model does not reveal them.
"""

import dataclasses
import io
import logging
from pathlib import Path

import numpy as np

from revgen.data.image_set import ImageSet
from revgen.data.spec import Request
from revgen.errors import RevgenError
from revgen.storage.output import PathLike, write_whole
from revgen.storage.runs import run_of

TRAINED_ON, HELD_OUT = "trained_on.npy", "held_out.npy"


def read_digests(folder: PathLike | None, name: str = TRAINED_ON) -> np.ndarray:
    """Load the digests of a run, given its folder or a model in it. Other folders have none."""
    if folder and (run := run_of(folder)) and (run / name).is_file():
        try:
            return np.load(run / name, allow_pickle=False)
        except (EOFError, ValueError) as error:
            raise RevgenError(f"{run / name} is damaged. Copy the run again.") from error
    return np.empty(0, np.uint64)


def write_digests(run: Path, name: str, digests: np.ndarray) -> None:
    """Save digests in a run's folder, atomically."""
    np.save(buffer := io.BytesIO(), digests)
    write_whole(run / name, buffer.getvalue())


def with_run_split(request: Request, run: Path) -> Request:
    """Return a request that reproduces a run's split. Format 1 recorded none, so it is redone."""
    if (run / HELD_OUT).is_file():
        return dataclasses.replace(request, held_out=read_digests(run, HELD_OUT))
    return dataclasses.replace(request, format_1=True, split="folders")


def unseen(
    images: ImageSet, chosen: np.ndarray, trained_on: np.ndarray, exact: bool = False
) -> np.ndarray:
    """Return a mask over the `chosen` images that is true for those not trained on.

    Near-duplicates of training images count as trained on, unless `exact` is true.
    """
    groups = images.rows.digests if exact else images.rows.groups
    fresh = ~np.isin(groups[chosen], groups[np.isin(images.rows.digests, trained_on)])
    if not fresh.all():
        logging.getLogger(__name__).warning(
            "The model was trained on %d of these %d images, or on near-duplicates of them, so "
            "they are not scored.",
            (~fresh).sum(),
            len(fresh),
        )
    return fresh


def drop_leaked(images: ImageSet, trained_on: np.ndarray, exact: bool) -> ImageSet:
    """Remove the held-out images that the model has been trained on."""
    kept = ~images.held_out
    kept[images.held_out] = unseen(images, images.held_out, trained_on, exact)
    return images.where(kept)
