"""The one loop of all runs: start or continue, train, and say how it ended."""

import contextlib
import errno
import io
import logging
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from revgen.data import seen
from revgen.errors import RevgenError, check_integer, check_number
from revgen.learned.architecture import check_architecture, widths_for
from revgen.learned.loading import build, load
from revgen.output import command_line
from revgen.training import checkpoint, ranks
from revgen.training.batches import own_rows
from revgen.training.checkpoint import Checkpoint
from revgen.training.datamodule import ImageDataModule
from revgen.training.folder import Run
from revgen.training.loggers import check_logger, dashboards
from revgen.training.module import Diverged, ReversalModule, check_learning_rate
from revgen.training.paths import PathDataModule
from revgen.training.settings import group, limits
from revgen.training.snapshots import Snapshots
from revgen.training.trainer import make_trainer

Data = ImageDataModule | PathDataModule


class Result(NamedTuple):
    """A finished run's model, and its held-out loss (the training loss, if nothing is held out)."""

    model: Any
    loss: float


def fit(run: Run, data: Data, objects: dict[str, Any]) -> Result:
    """Train on `data` to the run's limit. `objects` are as in `make_trainer`."""
    settings, folder = run.settings, run.folder
    check_integer("seed", settings["seed"], 0, 2**63 - 1)
    check_integer("previews", settings["previews"], 0)
    check_number("save_minutes", settings["save_minutes"], 1e-6, 10**6)
    check_learning_rate(settings["optimizer.lr"])
    check_logger(group(settings, "logger"))

    with _quiet(), _explained(run), contextlib.ExitStack() as stack:
        trainer, snapshots = make_trainer(run, objects, small=isinstance(data, PathDataModule))
        if settings["model.widths"] is None:
            seconds, device = snapshots.clock.time_remaining(), trainer.strategy.root_device
            settings["model.widths"] = widths_for(seconds and seconds / 60, device.type)
        check_architecture(**group(settings, "model"))
        if ranks.is_first() and run.record.data is not None:
            stack.enter_context(run.locked())
        state = _last_checkpoint(run)
        if state and state["finished"] == limits(settings):
            print("The run is finished. To extend it, raise minutes or trainer.max_steps.")
            if ranks.is_first() and not (run.record.finished and (folder / "model").exists()):
                checkpoint.export(folder, state)
        else:
            data.trainer = trainer
            model = build(**state["model"]) if state else _first_model(run, data)
            module = ReversalModule(model, settings["optimizer.lr"], settings["seed"])
            _check_continues(run, data, state, trainer, snapshots)
            trained_on = None
            if isinstance(data, ImageDataModule):
                origin = folder if run.record.data else settings["init"]
                trained_on = data.after(
                    seen.read(Path(origin)) if origin else np.empty(0, np.uint64)
                )
            settings |= data.choices()
            own_rows(trainer, settings["data.batch_size"])  # Refuse before anything is written.
            if ranks.is_first():
                if run.record.data is None:
                    stack.enter_context(run.locked())
                _begin(run, data, state, trainer)
                if trained_on is not None:
                    seen.write(folder, trained_on)
                step = state["global_step"] if state else 0
                trainer.loggers = [*trainer.loggers, *stack.enter_context(dashboards(run, step))]
            state = _train(run, data, state, trainer, module, snapshots)
        if ranks.is_first() and not run.record.finished:
            run.record.finished = True
            run.save()
        _report(run, data, state)
    return _result(state, trainer.strategy.root_device)


def _last_checkpoint(run: Run) -> Checkpoint | None:
    state = checkpoint.read(run.folder)
    if state is None and (run.folder / "model").exists():
        raise RevgenError(
            f"{run.folder} has a model but no {checkpoint.LAST} to continue from. Start a new run "
            f"from the model, with init={run.folder}"
        )
    return state


def _first_model(run: Run, data: Data) -> Any:
    if run.settings["init"] is None:
        return data.new_model(**group(run.settings, "model"))
    model = load(run.settings["init"], "cpu")
    if not isinstance(data, ImageDataModule) or model.describe()["kind"] != "images":
        raise RevgenError("init fine-tunes an image model on images. Leave it out for a system.")
    for name in group(run.settings, "model"):
        key, own = f"model.{name}", model.describe()[name]
        if run.given.get(key, own) != own:
            raise RevgenError(
                f"The model of init has {key}={own}. Leave that key out, and any preset that "
                "sets it."
            )
        run.settings[key] = own
    adapted = data.adapt(model)
    kept = len({*model.classes} & {*adapted.classes})
    classes = f", and keeping {kept} of its {len(model.classes)} classes" if model.classes else ""
    print(f"Fine-tuning {run.settings['init']}{classes}.")
    return adapted


def _check_continues(
    run: Run, data: Data, state: Checkpoint | None, trainer: Trainer, snapshots: Snapshots
) -> None:
    if run.record.data not in (None, data.fingerprint):
        raise RevgenError(
            f"The data are not those that {run.folder} was trained on. Put them back, or fine-tune "
            f"on the new data in a new run, with init={run.folder}"
        )
    if state is None:
        return
    if not snapshots.checkpoints:
        raise RevgenError(
            "A resumed run must keep its checkpoint up to date. Leave out "
            "trainer.enable_checkpointing."
        )
    step, seconds = state["global_step"], state["seconds"]
    allowed = snapshots.clock.time_remaining()  # All of the limit: the clock is not restored yet.
    if (
        0 < trainer.max_steps <= step
        or 0 < (trainer.max_epochs or 0) <= state["epoch"]
        or (state["finished"] and allowed is not None and allowed <= seconds)
    ):
        raise RevgenError(
            f"The run has had {step} steps in {seconds / 60:.3g} minutes, and its limit counts "
            "from the start. Give a higher one."
        )


def _begin(run: Run, data: Data, state: Checkpoint | None, trainer: Trainer) -> None:
    devices = f"{trainer.world_size} x " if trainer.world_size > 1 else ""
    print(
        f"{data.summary()}, on {devices}{trainer.strategy.root_device.type} in precision "
        f"{trainer.precision}."
    )
    if state:
        print(f"Resuming at step {state['global_step']}.")
    if state and state["finished"]:
        print(f"The model so far is kept in {checkpoint.keep_model(run.folder, state)}")
    print(
        f"Follow it in {run.folder / 'previews'}, or with: "
        f"{command_line('tensorboard', '--logdir', str(run.folder))}",
        flush=True,
    )
    run.record.data, run.record.finished = data.fingerprint, False
    run.save()


def _train(
    run: Run,
    data: Data,
    state: Checkpoint | None,
    trainer: Trainer,
    module: ReversalModule,
    snapshots: Snapshots,
) -> Checkpoint:
    path = (run.folder / checkpoint.LAST).absolute() if state else None
    try:
        trainer.fit(module, data, ckpt_path=path, weights_only=True)
    except MisconfigurationException as error:
        raise RevgenError(
            f"Lightning refused the trainer's arguments: {error} To take a key back, resume with "
            "trainer.KEY=null."
        ) from error
    except SystemExit:
        if not ranks.is_first():
            raise SystemExit from None  # Launchers answer a failure by killing the first rank too.
        print(f"Stopped at step {trainer.global_step}.")
        if snapshots.state:
            _report(run, data, snapshots.state)
        if snapshots.checkpoints:
            print(f"Resume:    {run.resume_command()}")
        raise
    if not (snapshots.state and snapshots.state["finished"] == limits(run.settings)):
        raise RevgenError("The trainer's limits allowed no update. Raise them.")
    return snapshots.state


def _result(state: Checkpoint, device: torch.device) -> Result:
    model = build(**state["model"])
    model.load_state_dict(checkpoint.chosen_weights(state))
    key = "loss" if checkpoint.has_worsened(state) else "latest"
    return Result(
        model.requires_grad_(False).eval().to(device), state["best"].get(key, state["loss"])
    )


def _report(run: Run, data: Data, state: Checkpoint) -> None:
    folder, best = run.folder, state["best"]
    if checkpoint.has_worsened(state):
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
    if isinstance(data, ImageDataModule):
        print(f"Draw more: {command_line('revgen', 'sample', f'model={folder}')}")
    else:
        print(f"In Python: revgen.load({str(folder)!r}).chain(systems)")


@contextlib.contextmanager
def _explained(run: Run) -> Iterator[None]:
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
        message = "Training ran out of memory. Lower data.batch_size, data.size or model.widths."
        if run.record.data and (size := run.settings["data.batch_size"]) > 1:
            parts = 2 * (run.settings.get("trainer.accumulate_grad_batches") or 1)
            keys = f"data.batch_size={size // 2}", f"trainer.accumulate_grad_batches={parts}"
            message += f" For updates of the same size, resume: {run.resume_command(*keys)}"
        raise RevgenError(message) from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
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
