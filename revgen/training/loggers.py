"""A run's dashboards: `metrics.csv` and TensorBoard always, and Weights & Biases by choice."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from PIL import Image

from revgen.errors import RevgenError, check_choice, check_keys
from revgen.output import command_line
from revgen.training.folder import Run
from revgen.training.metrics import MetricsFile
from revgen.training.settings import nest

WANDB_KEYS = ("project", "entity", "name", "tags", "group")


def check_logger(config: dict[str, Any]) -> None:
    """Refuse a logger that does not exist, or keys that it does not have."""
    check_choice("logger", config.get("kind"), ("tensorboard", "wandb"))
    check_keys(config, ("kind", *WANDB_KEYS), "logger.")
    if config["kind"] != "wandb" and len(config) > 1:
        raise RevgenError("Only Weights & Biases takes logger keys. Add logger=wandb.")


@contextlib.contextmanager
def dashboards(run: Run, first_step: int) -> Iterator[list[Logger]]:
    """The run's loggers, which go on from `first_step`."""
    loggers: list[Logger] = [
        TensorBoardLogger(
            run.folder, "", "tensorboard", default_hp_metric=False, purge_step=first_step
        ),
        MetricsFile(run.folder / "metrics.csv", first_step),
    ]
    with contextlib.ExitStack() as stack:
        if run.settings["logger.kind"] == "wandb":
            loggers.append(stack.enter_context(_wandb_logger(run)))
        yield loggers


@contextlib.contextmanager
def _wandb_logger(run: Run) -> Iterator[Logger]:
    """A Weights & Biases run that never prompts: without a key it records offline."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    folder, config = run.folder, nest(run.settings)
    options = {key: config["logger"].get(key) for key in WANDB_KEYS}
    options["project"] = options["project"] or os.environ.get("WANDB_PROJECT", "revgen")
    options |= {"id": run.record.id, "resume": "allow", "allow_val_change": True}
    if (tags := options["tags"]) is not None:
        options["tags"] = [str(tag) for tag in (tags if isinstance(tags, list | tuple) else [tags])]
    private = wandb.Settings(
        console="off",
        save_code=False,
        disable_git=True,
        x_disable_meta=True,
        x_save_requirements=False,
    )
    try:
        online = wandb.setup().settings.mode in ("online", "shared")
        keyless = online and not wandb.login(prompt=False, verify=False)
        options["mode"] = "offline" if keyless else None
        remote = wandb.init(
            dir=folder, config=config, settings=private, reinit="create_new", **options
        )
    except (wandb.Error, ValueError) as error:
        raise RevgenError(
            f"Weights & Biases did not start: {error} Set WANDB_MODE=offline to record locally."
        ) from error
    if keyless:
        print(
            "No Weights & Biases key was found, so the run is recorded offline. Upload it with "
            f"`wandb login`, then: {command_line('wandb', 'sync', str(Path(remote.dir).parent))}"
        )
    with remote:
        remote.define_metric("*", step_metric="trainer/global_step")
        yield WandbLogger(experiment=remote)


def log_picture(trainer: Trainer, key: str, picture: Image.Image) -> None:
    """Show a picture on every dashboard, beside the numbers of the latest update."""
    step = trainer.global_step - 1
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            pixels = np.asarray(picture.convert("RGB"))
            logger.experiment.add_image(key, pixels, step, dataformats="HWC")
        elif isinstance(logger, WandbLogger):
            logger.log_image(key, [picture], step=step)


def flush(trainer: Trainer) -> None:
    """Write out the events that TensorBoard holds back, which a crash would lose."""
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            logger.experiment.flush()
