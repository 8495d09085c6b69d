"""What a run prints when it starts, ends or fails."""

import contextlib
from collections.abc import Iterator

from lightning.pytorch import Trainer

from revgen.errors import RevgenError, is_disk_full, is_out_of_memory
from revgen.settings import OptimizerSettings
from revgen.storage.output import command_line
from revgen.training import checkpoint
from revgen.training.best import has_worsened, is_unstable
from revgen.training.checkpoint import Checkpoint
from revgen.training.divergence import Diverged
from revgen.training.folder import Run, init_key


def announce(run: Run, summary: str, trainer: Trainer) -> None:
    """Print what is trained on, on which devices, and how to follow the run."""
    if not run.kept:
        return
    devices = f"{trainer.world_size} x " if trainer.world_size > 1 else ""
    print(
        f"{summary}, on {devices}{trainer.strategy.root_device.type} in precision "
        f"{trainer.precision}.\nFollow it in {run.folder / 'previews'}, or with: "
        f"{command_line('tensorboard', '--logdir', str(run.folder))}",
        flush=True,
    )


def report(run: Run, state: Checkpoint) -> None:
    """Print where the results are and how to use them, and whether the best model was exported."""
    if not run.kept:
        return
    folder, best = run.folder, state["best"]
    if has_worsened(state):
        cause, cure = "a sign of memorising the data", "More data"
        if is_unstable(state):
            cause, cure = "and the training loss rose too", "A lower optimizer.lr"
        print(
            f"The held-out loss rose from {best['loss']:.4f} at step {best['step']} to "
            f"{best['latest']:.4f}, {cause}, so the exported model is the best one, of step "
            f"{best['step']}. {cure} would help."
        )
        if (last := folder / checkpoint.LAST.with_name("last")).exists():
            print(f"Last one:  {last}")
    if previews := sorted((folder / "previews").glob("*.png")):
        print(f"Preview:   {previews[-1]}")
    print(f"Results:   {folder}")
    if state["model"]["kind"] == "images":
        keys = [*run.network_keys(), *["given=INPUTS"] * bool(state["model"]["given"])]
        command = command_line("revgen", "sample", f"model={folder}", *keys)
        print(f"Draw more: {command}")
    else:
        print(f"In Python: revgen.load({str(folder)!r}).chain(systems)")


@contextlib.contextmanager
def explained(run: Run) -> Iterator[None]:
    """Turn divergence, a full disk and a lack of memory into errors that say how to continue."""
    try:
        yield
    except Diverged as error:
        lower = f"optimizer.lr={min(run.settings.optimizer.lr / 3, OptimizerSettings.lr):.2g}"
        resume = f"Resume at a lower rate: {run.resume_command(lower)}"
        if state := checkpoint.read(run.folder):
            kept = f"{run.folder / checkpoint.LAST}, of step {state['global_step']}"
            cure = f"The last good checkpoint is {kept}. {resume}"
        elif (run.folder / "model").exists():
            cure = f"Start a new run from the last good model, with {init_key(run.folder)} {lower}"
        else:
            cure = f"No checkpoint was written yet. {resume}"
        raise RevgenError(f"{error} {cure}") from None
    except (MemoryError, OSError, RuntimeError) as error:
        if isinstance(error, OSError) and is_disk_full(error):
            resume = f", then resume: {run.resume_command()}" if run.record.data else "."
            raise RevgenError(
                f"The disk is full ({error.strerror}). The files saved before are whole. "
                f"Free some space{resume}"
            ) from error
        if not is_out_of_memory(error):
            raise
        message = "Training ran out of memory. Lower data.batch_size, data.size or model.size."
        if run.record.data and (size := run.batch_size) > 1:
            parts = 2 * (run.settings.trainer.get("accumulate_grad_batches") or 1)
            keys = f"data.batch_size={size // 2}", f"trainer.accumulate_grad_batches={parts}"
            message += f" For updates of the same size, resume: {run.resume_command(*keys)}"
        raise RevgenError(message) from error
