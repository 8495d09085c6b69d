"""A run's checkpoint, and the model folders that are exported from it.

The checkpoint is Lightning's, with these entries added:

    format_version  The version of this file format.
    model           The model's description, from which `loading.restore` rebuilds it.
    best            The EMA weights with the lowest held-out loss. See `best.py`.
    finished        The limits that the run has reached, or None if it is unfinished.
    seconds, loss   The training time over all resumes, and the recent training loss.
"""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import CheckpointIO
from safetensors import SafetensorError

from revgen.errors import RevgenError, check_version, is_out_of_memory
from revgen.storage import files, migrations
from revgen.storage.output import write_whole
from revgen.training.best import chosen_weights, last_weights
from revgen.training.folder import init_key

FORMAT_VERSION = 2
LAST = Path("checkpoints", "last.ckpt")

Checkpoint = dict[str, Any]


class RunCheckpointIO(CheckpointIO):
    """Has Lightning use `write` and `read` for the run's own checkpoint.

    Lightning's default is not atomic across file systems, and it hides a PermissionError. Other
    paths, such as those of a user's ModelCheckpoint, go to the plugin that the Trainer had before.

    Attributes:
        enabled: Without it, the run's checkpoint is not written.
    """

    def __init__(self, trainer: Trainer, folder: Path, enabled: bool) -> None:
        self.folder, self.path, self.enabled = folder, path_of(folder), enabled
        self.accumulated = trainer.accumulate_grad_batches
        self.other = trainer.strategy.checkpoint_io

    def save_checkpoint(
        self, checkpoint: Checkpoint, path: Any, storage_options: Any = None
    ) -> None:
        if Path(path) != self.path:
            self.other.save_checkpoint(checkpoint, path, storage_options)
        elif self.enabled:
            write(self.folder, checkpoint)

    def load_checkpoint(self, path: Any, *arguments: Any, **options: Any) -> Checkpoint:
        if Path(path) != self.path:
            return self.other.load_checkpoint(path, *arguments, **options)
        if (state := read(self.folder)) is None:
            raise FileNotFoundError(path)
        state["loops"]["fit_loop"] |= _new_epoch(state, self.accumulated)
        return state

    def remove_checkpoint(self, path: Any) -> None:
        self.other.remove_checkpoint(path)

    def teardown(self) -> None:
        self.other.teardown()


def _new_epoch(state: Checkpoint, accumulated: int) -> dict[str, Any]:
    """Loop counters, in the layout of Lightning's checkpoints, that begin a new epoch.

    A run saves at the start of a batch, from where Lightning would miscount updates. The position
    within the epoch is also void if the batch size or the accumulation has changed. These counters
    are those of a save in `on_train_batch_end`, as ModelCheckpoint makes it, at an epoch's start.
    """

    def at_end_of(batch: int) -> dict[str, int]:
        return {"ready": batch, "started": batch, "processed": batch, "completed": batch - 1}

    updates, epoch = state["global_step"], state["epoch"]
    batches = {"total": at_end_of(updates * accumulated), "current": at_end_of(0)}
    epochs = {"ready": epoch + 1, "started": epoch, "processed": epoch, "completed": epoch}
    return {
        "epoch_loop.state_dict": {"_batches_that_stepped": updates - 1},
        "epoch_loop.batch_progress": batches | {"is_last_batch": False},
        "epoch_progress": {"total": epochs, "current": epochs},
    }


def path_of(folder: Path) -> Path:
    """The path of the run's checkpoint. It is absolute, so Lightning cannot take it for a URL."""
    return (folder / LAST).absolute()


def write(folder: Path, state: Checkpoint) -> None:
    """Replace the run's checkpoint atomically."""
    torch.save(state, buffer := io.BytesIO())  # On a full disk, torch's own errors name no cause.
    write_whole(folder / LAST, buffer.getvalue())


def read(folder: Path) -> Checkpoint | None:
    """The run's checkpoint in today's format, if it has one. Reading runs no code from the file.

    The entry `alias` is added. For a migrated checkpoint, it holds the hash that the model had.
    """
    if not (path := folder / LAST).is_file():
        return None
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load ignores the archive's checksums.
            if broken := archive.testzip():
                raise zipfile.BadZipFile(broken)
        state = torch.load(path, "cpu", weights_only=True)
        version = state["format_version"]
    except Exception as error:  # A damaged pickle can raise nearly anything.
        if is_out_of_memory(error) or isinstance(error, PermissionError):
            raise
        raise RevgenError(
            f"The checkpoint {path} is damaged. Copy it again, or start a new run from its "
            f"model, with {init_key(folder)}"
        ) from error
    check_version(path, version, FORMAT_VERSION)
    *_, alias = files.migrated(state["model"], chosen_weights(state), version)
    return migrations.checkpoint(state) | {"format_version": FORMAT_VERSION, "alias": alias}


def export(folder: Path, state: Checkpoint, only_damaged: bool = False) -> None:
    """Write `model/`. If the run has a checkpoint, write the last and the best model beside it."""
    models: list[tuple[Path, dict[str, torch.Tensor], files.Alias | None]] = []
    if (folder / LAST).exists():
        models.append((LAST.with_name("last"), last_weights(state), None))
        if state["best"]:
            models.append((LAST.with_name("best"), state["best"]["weights"], None))
    models.append((Path("model"), chosen_weights(state), state.get("alias")))
    for place, weights, alias in models:
        if not (only_damaged and _is_intact(folder / place)):
            files.write(folder / place, state["model"], weights, alias)


def keep_model(folder: Path, state: Checkpoint) -> Path:
    """Copy a finished run's model to a folder that further training leaves alone."""
    if not _is_intact(kept := folder / f"model_step{state['global_step']}"):
        files.write(kept, state["model"], chosen_weights(state), state.get("alias"))
    return kept


def _is_intact(model: Path) -> bool:
    try:
        files.read(model)
    except (OSError, ValueError, TypeError, LookupError, SafetensorError):
        return False
    return True
