"""A run's Lightning Trainer: the user's arguments, over defaults chosen for the machine."""

import inspect
import os
from datetime import timedelta
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
)
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from revgen.core.devices import choose_device, has_fast_bfloat16
from revgen.errors import RevgenError, check_integer, check_keys
from revgen.settings import DEFAULT_MINUTES
from revgen.training import ranks
from revgen.training.best import Best
from revgen.training.callbacks import Clock, Progress, Throughput
from revgen.training.checkpoint import RunCheckpointIO
from revgen.training.data_interface import DataModule
from revgen.training.folder import Run, names_code
from revgen.training.module import check_precision
from revgen.training.snapshots import Snapshots

TRAINER_KEYS = tuple(inspect.signature(Trainer).parameters)


def make_trainer(run: Run, data: DataModule, objects: dict[str, Any]) -> tuple[Trainer, Snapshots]:
    """A Trainer, as yet without the run's dashboards, and the callback that saves the run.

    The time limit and the precision that are chosen here are added to the run's settings.

    Args:
        run: Its `trainer.` settings are the arguments. Those that are None take revgen's default.
        objects: The caller's arguments that are not plain values, such as callbacks.
    """
    given, small = _arguments(run, objects), data.has_small_model
    accelerator = given.pop("accelerator", "auto")
    device = choose_device(
        {"auto": "cpu" if small else None, "gpu": "cuda"}.get(str(accelerator), accelerator)
    )
    asked = (run.record.command | run.explicit).get("trainer.precision")
    if given.get("precision") == "bf16-mixed" and not asked and not has_fast_bfloat16(device):
        del given["precision"]  # It was chosen for another machine, and this one emulates it.
    extra = given.pop("callbacks", [])
    extra = list(extra) if isinstance(extra, list | tuple) else [extra]
    if not all(isinstance(callback, Callback) for callback in extra):
        raise RevgenError("trainer.callbacks must be a list of Lightning callbacks.")
    interval = given.get("val_check_interval")

    try:
        clock = Clock(_duration(run, given.pop("max_time", None)))
        own_validation = interval is None and "check_val_every_n_epoch" not in given
        checkpoints = given.pop("enable_checkpointing", True)
        snapshots = Snapshots(run, data, clock, checkpoints, own_validation)
        watch = snapshots.watch
        bar = [Progress()] if given.pop("enable_progress_bar", True) and ranks.is_first() else []
        defaults: dict[str, Any] = {
            **ranks.launched(),
            **({} if device.index is None else {"devices": [device.index]}),
            "accelerator": device.type,
            "plugins": _cluster(),
            "precision": "bf16-mixed" if has_fast_bfloat16(device) and not small else "32-true",
            "default_root_dir": run.folder,
            "logger": False,
            "log_every_n_steps": 10,
            "callbacks": [clock, watch, Best(watch), Throughput(), snapshots, *bar, *extra],
            "enable_checkpointing": any(isinstance(c, Checkpoint) for c in extra),
            "enable_progress_bar": any(isinstance(c, ProgressBar) for c in extra),
            "enable_model_summary": False,
            "num_sanity_val_steps": 0,
        }
        if own_validation:
            defaults |= {"val_check_interval": 1, "check_val_every_n_epoch": None}
        elif interval is not None and not isinstance(interval, float):
            defaults["check_val_every_n_epoch"] = None
        trainer = Trainer(**{**defaults, **given})
    except (MisconfigurationException, RuntimeError, TypeError, ValueError) as error:
        raise RevgenError(f"Lightning refused the trainer's arguments: {error}") from error
    trainer.strategy.checkpoint_io = RunCheckpointIO(trainer, run.folder, checkpoints)
    check_precision(trainer)
    _check_processes(trainer, timed_validation=not isinstance(interval, int | float | None))
    run.settings.trainer["precision"] = trainer.precision
    return trainer, snapshots


def _cluster() -> ClusterEnvironment | None:
    """The cluster plugin for a SLURM job, or None to let Lightning choose.

    Lightning would assume that srun started any process of a job, and would requeue the job with
    checkpoints of its own.
    """
    if ranks.under_srun():
        return SLURMEnvironment(auto_requeue=False)
    if "SLURM_NTASKS" not in os.environ or ranks.under_torchrun():
        return None
    alone = LightningEnvironment()
    if ranks.is_first():
        alone.set_global_rank(0)  # Lightning's loggers would go by SLURM_PROCID.
    return alone


def _arguments(run: Run, objects: dict[str, Any]) -> dict[str, Any]:
    arguments = dict(run.settings.trainer)
    check_keys(arguments, TRAINER_KEYS, "trainer.")
    for key in filter(lambda key: names_code(arguments[key]), list(arguments)):
        arguments[key] = objects.get(key)
        if arguments[key] is None:
            print(f"The run had trainer.{key}, which is code and so is left out. Give it again.")
    given = {key: value for key, value in arguments.items() if value is not None}
    for key in ("max_steps", "max_epochs", "accumulate_grad_batches"):
        check_integer(f"trainer.{key}", given.get(key, 1), 1)
    return given


def _duration(run: Run, max_time: Any) -> Any:
    if not run.settings.limits():
        run.settings.minutes = DEFAULT_MINUTES
    if (minutes := run.settings.minutes) is None:
        return max_time
    if max_time is not None:
        raise RevgenError("minutes and trainer.max_time are the same limit. Give only one.")
    return timedelta(minutes=minutes)


def _check_processes(trainer: Trainer, timed_validation: bool) -> None:
    if hasattr(trainer.strategy.launcher, "get_extra_results"):  # Only spawn and fork have this.
        raise RevgenError(
            "Several devices need a process each. Use trainer.strategy=ddp, from the command line "
            "or a script, and not from a notebook."
        )
    if trainer.world_size == 1 and not ranks.is_first():
        raise RevgenError(
            "This is one of several processes that a launcher started, but the run has one device. "
            "Set trainer.devices and trainer.num_nodes to match, or launch one process."
        )
    if trainer.world_size > 1 and timed_validation:
        raise RevgenError(
            "Each device would time validation by its own clock. Give trainer.val_check_interval "
            "in batches, or leave it out."
        )
