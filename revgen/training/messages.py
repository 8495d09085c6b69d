"""What a run says as it starts, ends or fails, and what it keeps Lightning from saying."""

import contextlib
import errno
import io
import logging
import re
import warnings
from collections.abc import Iterator

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from revgen.errors import RevgenError
from revgen.storage.output import command_line
from revgen.training import checkpoint, ranks
from revgen.training.best import has_worsened
from revgen.training.checkpoint import Checkpoint
from revgen.training.folder import Run
from revgen.training.module import Diverged


def announce(run: Run, summary: str, trainer: Trainer) -> None:
    """What is trained on, where, and how to follow it."""
    devices = f"{trainer.world_size} x " if trainer.world_size > 1 else ""
    print(
        f"{summary}, on {devices}{trainer.strategy.root_device.type} in precision "
        f"{trainer.precision}.\nFollow it in {run.folder / 'previews'}, or with: "
        f"{command_line('tensorboard', '--logdir', str(run.folder))}",
        flush=True,
    )


def report(run: Run, state: Checkpoint) -> None:
    """Where the results are, and what to do with them."""
    folder, best = run.folder, state["best"]
    if has_worsened(state):
        print(
            f"The held-out loss rose from {best['loss']:.4f} at step {best['step']} to "
            f"{best['latest']:.4f}, a sign of memorising the data, so the exported model is the "
            f"best one, of step {best['step']}. More data would help."
        )
        if (last := folder / checkpoint.LAST.with_name("last")).exists():
            print(f"Last one:  {last}")
    if previews := sorted((folder / "previews").glob("*.png")):
        print(f"Preview:   {previews[-1]}")
    print(f"Results:   {folder}")
    if state["model"]["kind"] == "images":
        command = command_line("revgen", "sample", f"model={folder}", *run.network_keys())
        print(f"Draw more: {command}")
    else:
        print(f"In Python: revgen.load({str(folder)!r}).chain(systems)")


@contextlib.contextmanager
def explained(run: Run) -> Iterator[None]:
    """Turn the failures that a long run meets into messages, each with the way to go on."""
    try:
        yield
    except Diverged as error:
        if state := checkpoint.read(run.folder):
            kept = f"is {run.folder / checkpoint.LAST}, of step {state['global_step']}"
        else:
            kept = "was not written yet"
        lower = run.resume_command(f"optimizer.lr={run.settings['optimizer.lr'] / 3:.2g}")
        raise RevgenError(f"{error} The last good checkpoint {kept}. Resume: {lower}") from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        resume = f", then resume: {run.resume_command()}" if run.record.data else "."
        raise RevgenError(
            f"The disk is full ({error.strerror}). The files saved before are whole. "
            f"Free some space{resume}"
        ) from error
    except (MemoryError, RuntimeError) as error:
        lack = r"out of memory|can't allocate memory|not enough memory|bad_alloc"
        if not (
            isinstance(error, MemoryError | torch.OutOfMemoryError) or re.search(lack, str(error))
        ):
            raise
        message = "Training ran out of memory. Lower data.batch_size, data.size or model.size."
        if run.record.data and (size := run.settings["data.batch_size"]) > 1:
            parts = 2 * (run.settings.get("trainer.accumulate_grad_batches") or 1)
            keys = f"data.batch_size={size // 2}", f"trainer.accumulate_grad_batches={parts}"
            message += f" For updates of the same size, resume: {run.resume_command(*keys)}"
        raise RevgenError(message) from error


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hide Lightning's banners, its advice on choices that are deliberate here, and other ranks."""
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", "Total length of `list`")  # Nothing is held out.
        warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
        for name in ("pytorch", "fabric"):
            logger = logging.getLogger(f"lightning.{name}")
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        if not ranks.is_first():
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        yield
