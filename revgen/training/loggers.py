"""A run's dashboards: `metrics.csv` and TensorBoard always, and Weights & Biases by choice."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from PIL import Image

from revgen.errors import RevgenError, check_choice, check_keys
from revgen.output import command_line

WANDB_KEYS = ("project", "entity", "name", "tags", "group")


def check_logger(config: dict[str, Any]) -> None:
    """Refuse a logger that does not exist, or keys that it does not have."""
    check_choice("logger", config.get("kind"), ("tensorboard", "wandb"))
    check_keys(config, ("kind", *WANDB_KEYS), "logger.")
    if config["kind"] != "wandb" and len(config) > 1:
        raise RevgenError("Only Weights & Biases takes logger keys. Add logger=wandb.")


def local_loggers(folder: Path) -> list[Logger]:
    """The loggers that write to the run's folder, once there is something to write."""
    return [
        TensorBoardLogger(folder, name="", version="tensorboard", default_hp_metric=False),
        CSVLogger(folder, name="", version="", flush_logs_every_n_steps=10),
    ]


@contextlib.contextmanager
def wandb_logger(folder: Path, config: dict[str, Any]) -> Iterator[Logger]:
    """A Weights & Biases run that never prompts: without a key it records offline."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    options = {key: config["logger"].get(key) for key in WANDB_KEYS}
    options["project"] = options["project"] or os.environ.get("WANDB_PROJECT", "revgen")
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
        if online and not wandb.login(prompt=False, verify=False):
            options["mode"] = "offline"
            sync = command_line("wandb", "sync", str(folder / "wandb" / "latest-run"))
            print(
                "No Weights & Biases key was found, so the run is recorded offline. Upload it with "
                f"`wandb login`, then: {sync}"
            )
        run = wandb.init(
            dir=folder, config=config, settings=private, reinit="create_new", **options
        )
    except (wandb.Error, ValueError) as error:
        raise RevgenError(
            f"Weights & Biases did not start: {error} Set WANDB_MODE=offline to record locally."
        ) from error
    with run:
        run.define_metric("*", step_metric="trainer/global_step")
        yield WandbLogger(experiment=run)


def log_picture(trainer: Trainer, key: str, picture: Image.Image) -> None:
    """Show a picture on every dashboard."""
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            pixels = np.asarray(picture.convert("RGB"))
            logger.experiment.add_image(key, pixels, trainer.global_step, dataformats="HWC")
        elif isinstance(logger, WandbLogger):
            logger.log_image(key, [picture], step=trainer.global_step)
