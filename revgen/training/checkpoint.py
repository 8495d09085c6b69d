"""A run's checkpoint, which is Lightning's, and the models that are exported from it."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from safetensors import SafetensorError

from revgen.errors import RevgenError, check_version
from revgen.storage import files, migrations
from revgen.storage.output import write_whole
from revgen.training.best import chosen_weights, last_weights
from revgen.training.folder import init_key

FORMAT_VERSION = 2
LAST = Path("checkpoints", "last.ckpt")

Checkpoint = dict[str, Any]


def take(trainer: Trainer, **extra: Any) -> Checkpoint:
    """The state of training. `trainer.save_checkpoint` is not atomic, and hides some failures."""
    state = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    return state | {"format_version": FORMAT_VERSION, **extra}


def write(folder: Path, state: Checkpoint) -> None:
    """Replace the run's checkpoint."""
    torch.save(state, buffer := io.BytesIO())  # On a full disk, torch's own errors name no cause.
    write_whole(folder / LAST, buffer.getvalue())


def read(folder: Path) -> Checkpoint | None:
    """The run's checkpoint, if it has one, in today's format. Reading runs no code."""
    if not (path := folder / LAST).is_file():
        return None
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load ignores its checksums.
            if broken := archive.testzip():
                raise zipfile.BadZipFile(broken)
        state = torch.load(path, "cpu", weights_only=True)
        version = state["format_version"]
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise RevgenError(
            f"The checkpoint {path} is damaged. Copy it again, or start a new run from its "
            f"model, with {init_key(folder)}"
        ) from error
    check_version(path, version, FORMAT_VERSION)
    *_, alias = files.migrated(state["model"], chosen_weights(state), version)
    return migrations.checkpoint(state) | {"alias": alias}


def restore_counters(trainer: Trainer, state: Checkpoint) -> None:
    """Have the trainer begin a fresh epoch at the checkpoint's update.

    Lightning's own return into the middle of an epoch miscounts updates that fall on a validation,
    and fails if epochs have changed their length. Batches and noise follow the update's number.
    """
    del state["loops"]
    step, loop = state["global_step"], trainer.fit_loop.epoch_loop
    loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    loop._batches_that_stepped = step
    loop.batch_progress.total.ready = step * trainer.accumulate_grad_batches
    epochs: Any = trainer.fit_loop.epoch_progress.current
    epochs.processed = epochs.completed = state["epoch"]


def export(folder: Path, state: Checkpoint, only_damaged: bool = False) -> None:
    """Write `model/`, and beside a checkpoint both of the models that it is chosen from."""
    models: list[tuple[Path, dict[str, torch.Tensor], files.Alias | None]] = []
    if (folder / LAST).exists():
        models.append((LAST.with_name("last"), last_weights(state), None))
        if state["best"]:
            models.append((LAST.with_name("best"), state["best"]["weights"], None))
    models.append((Path("model"), chosen_weights(state), state.get("alias")))
    for place, weights, alias in models:
        if not (only_damaged and _is_whole(folder / place)):
            files.write(folder / place, state["model"], weights, alias)


def keep_model(folder: Path, state: Checkpoint) -> Path:
    """Write a finished run's model to where further training leaves it alone."""
    if not _is_whole(kept := folder / f"model_step{state['global_step']}"):
        files.write(kept, state["model"], chosen_weights(state), state.get("alias"))
    return kept


def _is_whole(model: Path) -> bool:
    try:
        files.read(model)
    except (OSError, ValueError, TypeError, LookupError, SafetensorError):
        return False
    return True
