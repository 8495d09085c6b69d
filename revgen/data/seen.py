"""The digests of the images that a run has trained on, those of the run before it included.

They stay in the run's folder, so a model that is handed on says nothing of its data.
"""

import dataclasses
import io
import logging
from pathlib import Path

import numpy as np

from revgen.data.images import ImageSet, Rows
from revgen.errors import RevgenError
from revgen.storage.output import PathLike, write_whole
from revgen.storage.runs import run_of

NAME = "trained_on.npy"


def read(folder: PathLike | None) -> np.ndarray:
    """Those of this run, or of the run that holds this model. Outside a run there are none."""
    if folder and (run := run_of(folder)) and (run / NAME).is_file():
        try:
            return np.load(run / NAME, allow_pickle=False)
        except (EOFError, ValueError) as error:
            raise RevgenError(f"{run / NAME} is damaged. Copy the run again.") from error
    return np.empty(0, np.uint64)


def write(run: Path, digests: np.ndarray) -> None:
    """Record them in a run's folder."""
    np.save(buffer := io.BytesIO(), digests)
    write_whole(run / NAME, buffer.getvalue())


def unseen(rows: Rows, seen: np.ndarray) -> np.ndarray:
    """Which of these rows were not trained on."""
    fresh = ~np.isin(rows.digests, seen)
    if not fresh.all():
        logging.getLogger(__name__).warning(
            "The model was trained on %d of these %d images, so they are not scored.",
            (~fresh).sum(),
            len(fresh),
        )
    return fresh


def hold_out_unseen(images: ImageSet, seen: np.ndarray) -> ImageSet:
    """The set without those held-out images that were trained on."""
    kept = ~images.held_out
    kept[images.held_out] = unseen(images.val, seen)
    return dataclasses.replace(images, rows=images.rows.where(kept), held_out=images.held_out[kept])
