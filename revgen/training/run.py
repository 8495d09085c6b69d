"""A training run: from data and settings to a model and a folder of results."""

import contextlib
import inspect
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from revgen.data.images import ImageSet, Size
from revgen.errors import RevgenError, check_integer, check_keys
from revgen.learned.model import COMPONENTS, WIDTHS, ImageModel, check_architecture, load
from revgen.output import PathLike, command_line, unused_folder
from revgen.training.datamodule import ImageDataModule
from revgen.training.loggers import check_logger, wandb_logger
from revgen.training.module import LEARNING_RATE, ReversalModule, check_learning_rate
from revgen.training.trainer import TRAINER_KEYS, make_trainer


class Result(NamedTuple):
    """A finished run's model, and its held-out loss (the training loss, if nothing is held out)."""

    model: ImageModel
    loss: float


def train(
    data: Any = "demo",
    *,
    minutes: float | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    root: PathLike | None = None,
    size: Size = None,
    channels: int | None = None,
    batch_size: int | None = None,
    widths: Sequence[int] = WIDTHS,
    components: int = COMPONENTS,
    lr: float = LEARNING_RATE,
    logger: str | dict[str, Any] = "tensorboard",
    **trainer: Any,
) -> ImageModel:
    """Train a model, as `revgen train` does, and return it.

    Args:
        data: A folder, the name of a data set, a uint8 array or a torch Dataset.
        minutes: The time limit. It is 3 unless `max_steps` or `max_epochs` is given.
        seed: For the first weights, the order of the images and the noise.
        out: A new or empty folder for the run. By default, a new one under `runs/`.
        root, size, channels, batch_size: As in `ImageDataModule`.
        widths, components: As in `ImageModel.for_images`.
        lr: The peak learning rate.
        logger: "wandb" adds Weights & Biases, as does {"kind": "wandb", "project": ...}.
        **trainer: Any argument of Lightning's Trainer, such as `max_steps`.
    """
    check_keys(trainer, (*TRAINER_KEYS, *inspect.signature(train).parameters))
    source: dict[str, Any] = {
        "root": root,
        "size": size,
        "channels": channels,
        "batch_size": batch_size,
    }
    images = ImageDataModule(data, seed=seed, **source)
    if images.name and root is None and Path(images.name).is_dir():
        raise RevgenError(
            f"'{data}' names both a data set and a folder here. Write './{data}' for the folder, "
            "and for the data set rename the folder or give it as root=."
        )
    config = {
        "data": {"name": images.name, "path": images.path, **source},
        "model": {"widths": widths, "components": components},
        "optimizer": {"lr": lr},
        "trainer": trainer,
        "logger": logger if isinstance(logger, dict) else {"kind": logger},
        "minutes": minutes,
        "seed": seed,
        "out": out,
    }
    return run(images, config).model


def run(data: ImageDataModule, config: dict[str, Any]) -> Result:
    """Train on `data`, with settings laid out as in `configs/train.yaml`."""
    seed = config["seed"]
    check_integer("seed", seed, 0, 2**63 - 1)
    check_architecture(**config["model"])
    check_learning_rate(config["optimizer"]["lr"])
    check_logger(config["logger"])
    folder = unused_folder(config["out"], "runs")

    with _quiet_lightning(), contextlib.ExitStack() as stack:
        trainer = make_trainer(folder, config["minutes"], config["trainer"])
        model = ImageModel.for_images(data.images.train, seed=seed, **config["model"])
        module = ReversalModule(model, config["optimizer"]["lr"], seed)
        _announce(data.images, trainer, folder)

        plain = json.loads(json.dumps(config, default=str))
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "config.yaml").open("x", encoding="utf-8") as file:
            yaml.safe_dump(plain, file, allow_unicode=True, sort_keys=False)
        if config["logger"]["kind"] == "wandb":
            trainer.loggers = [*trainer.loggers, stack.enter_context(wandb_logger(folder, plain))]
        try:
            trainer.fit(module, data)
        except SystemExit as stop:  # Ctrl-C or SIGTERM, which Lightning would end with status 0
            print(f"Stopped at step {trainer.global_step}.")
            _report(folder)
            raise SystemExit(stop.code or 1) from None

    if trainer.global_step == 0:
        raise RevgenError(
            "The trainer's limits allowed no update, so there is no model. Raise them."
        )
    _report(folder)
    metrics = trainer.callback_metrics
    loss = float(metrics.get("val/loss", metrics["train/loss"]))
    return Result(load(folder, trainer.strategy.root_device), loss)


def _announce(images: ImageSet, trainer: Trainer, folder: Path) -> None:
    if images.skipped:
        more = "; ..." if len(images.skipped) > 5 else ""
        print(f"Skipped {len(images.skipped)} files: {'; '.join(images.skipped[:5])}{more}")
    count, channels, height, width = images.train.shape
    print(
        f"Training on {count:,} {'grey' if channels == 1 else 'colour'} images of {height}x{width} "
        f"pixels ({len(images.val):,} more held out), on {trainer.strategy.root_device} in "
        f"precision {trainer.precision}.\nFollow it in {folder / 'previews'}, or with: "
        f"{command_line('tensorboard', '--logdir', str(folder))}",
        flush=True,
    )


def _report(folder: Path) -> None:
    if previews := sorted((folder / "previews").glob("*.png")):
        print(f"Samples:   {previews[-1]}")
    if (folder / "model").is_dir():
        print(
            f"Results:   {folder}\nDraw more: {command_line('revgen', 'sample', f'model={folder}')}"
        )


@contextlib.contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Hide Lightning's banners, and its advice on choices that are deliberate here."""
    loggers = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", "Experiment logs directory")
        warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
        try:
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
