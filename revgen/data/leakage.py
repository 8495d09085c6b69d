"""The digests of the images that a run has trained on, and of those that it holds out.

The first include those of the run that it fine-tunes. They stay in the run's folder, so a model
that is handed on says nothing of its data.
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
    """Those of this run, or of the run that holds this model. Outside a run there are none."""
    if folder and (run := run_of(folder)) and (run / name).is_file():
        try:
            return np.load(run / name, allow_pickle=False)
        except (EOFError, ValueError) as error:
            raise RevgenError(f"{run / name} is damaged. Copy the run again.") from error
    return np.empty(0, np.uint64)


def write_digests(run: Path, name: str, digests: np.ndarray) -> None:
    """Record them in a run's folder."""
    np.save(buffer := io.BytesIO(), digests)
    write_whole(run / name, buffer.getvalue())


def with_run_split(request: Request, run: Path) -> Request:
    """The request that gives a run's own split. One of format 1 did not record it."""
    if (run / HELD_OUT).is_file():
        return dataclasses.replace(request, held_out=read_digests(run, HELD_OUT))
    return dataclasses.replace(request, format_1=True, split="folders")


def unseen(
    images: ImageSet, chosen: np.ndarray, seen: np.ndarray, exact: bool = False
) -> np.ndarray:
    """Which chosen images were not trained on, nor, unless `exact`, were their near-duplicates."""
    groups = images.rows.digests if exact else images.rows.groups
    fresh = ~np.isin(groups[chosen], groups[np.isin(images.rows.digests, seen)])
    if not fresh.all():
        logging.getLogger(__name__).warning(
            "The model was trained on %d of these %d images, or on near-duplicates of them, so "
            "they are not scored.",
            (~fresh).sum(),
            len(fresh),
        )
    return fresh


def drop_leaked(images: ImageSet, seen: np.ndarray, exact: bool) -> ImageSet:
    """The set without those held-out images that were trained on."""
    kept = ~images.held_out
    kept[images.held_out] = unseen(images, images.held_out, seen, exact)
    return images.where(kept)
