"""A run's Lightning Trainer: the user's arguments, over defaults chosen for the machine."""

import inspect
from datetime import timedelta
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from revgen.core.devices import choose_device, has_fast_bfloat16
from revgen.errors import RevgenError, check_integer, check_keys, check_number
from revgen.training.callbacks import LONGEST_GAP_SECONDS, SNAPSHOTS, Progress, Snapshots
from revgen.training.loggers import local_loggers
from revgen.training.module import check_precision

DEFAULT_MINUTES = 3
TRAINER_KEYS = tuple(inspect.signature(Trainer).parameters)


def make_trainer(
    folder: Path, minutes: float | None, arguments: dict[str, Any], small: bool
) -> Trainer:
    """A Trainer that writes to `folder`. Arguments that are None take revgen's default.

    A `small` network gains nothing from a GPU or from bfloat16.
    """
    check_keys(arguments, TRAINER_KEYS, "trainer.")
    given = {key: value for key, value in arguments.items() if value is not None}
    accelerator = given.pop("accelerator", "auto")
    device = choose_device(
        {"auto": "cpu" if small else None, "gpu": "cuda"}.get(str(accelerator), accelerator)
    )

    extra = given.pop("callbacks", [])
    callbacks: list[Callback] = list(extra) if isinstance(extra, list | tuple) else [extra]
    if not all(isinstance(callback, Callback) for callback in callbacks):
        raise RevgenError("trainer.callbacks must be a list of Lightning callbacks.")
    callbacks.append(Snapshots(folder, checkpoints=given.pop("enable_checkpointing", True)))
    if given.pop("enable_progress_bar", True):
        callbacks.append(Progress())

    defaults = {
        "accelerator": device.type,
        "devices": 1,
        "precision": "bf16-mixed" if has_fast_bfloat16(device) and not small else "32-true",
        "default_root_dir": folder,
        "logger": local_loggers(folder),
        "log_every_n_steps": 10,
        "callbacks": callbacks,
        "enable_checkpointing": any(isinstance(c, Checkpoint) for c in callbacks),
        "enable_progress_bar": any(isinstance(c, ProgressBar) for c in callbacks),
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        **_limits(minutes, given),
    }
    try:
        trainer = Trainer(**{**defaults, **given})
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise RevgenError(f"Lightning refused the trainer's arguments: {error}") from error
    check_precision(trainer)
    if trainer.world_size > 1:
        raise RevgenError(
            "A run trains on one device. Set trainer.devices=1 and trainer.num_nodes=1."
        )
    return trainer


def _limits(minutes: float | None, given: dict[str, Any]) -> dict[str, Any]:
    """The time limit, and a validation schedule that suits the run's length."""
    for key in ("max_steps", "max_epochs", "accumulate_grad_batches"):
        check_integer(f"trainer.{key}", given.get(key, 1), 1)
    if minutes is None and not given.keys() & {"max_steps", "max_epochs", "max_time"}:
        minutes = DEFAULT_MINUTES

    limits: dict[str, Any] = {}
    interval: timedelta | int | None = None
    if minutes is not None:
        check_number("minutes", minutes, 0.001, 10**6)
        if "max_time" in given:
            raise RevgenError("minutes and trainer.max_time are the same limit. Give only one.")
        limits["max_time"] = timedelta(minutes=minutes)
        interval = min(limits["max_time"] / SNAPSHOTS, timedelta(seconds=LONGEST_GAP_SECONDS))
    elif "max_steps" in given:
        interval = max(1, given["max_steps"] // SNAPSHOTS) * given.get("accumulate_grad_batches", 1)
    interval = given.get("val_check_interval", interval)
    if interval and not isinstance(interval, float) and "check_val_every_n_epoch" not in given:
        limits |= {"val_check_interval": interval, "check_val_every_n_epoch": None}
    return limits
