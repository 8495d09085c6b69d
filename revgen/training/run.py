"""A training run: from data and settings to a model and a folder of results."""

import contextlib
import inspect
import io
import json
import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from revgen.core.chain import Chain
from revgen.core.systems import VectorSystem
from revgen.data.images import Size
from revgen.errors import RevgenError, check_integer, check_keys
from revgen.learned import mlp
from revgen.learned.loading import load
from revgen.learned.model import COMPONENTS, WIDTHS, ImageModel
from revgen.learned.network import check_architecture
from revgen.output import PathLike, command_line, unused_folder
from revgen.training.datamodule import ImageDataModule
from revgen.training.loggers import check_logger, wandb_logger
from revgen.training.module import LEARNING_RATE, ReversalModule, check_learning_rate
from revgen.training.paths import PathDataModule
from revgen.training.trainer import TRAINER_KEYS, make_trainer


class Result(NamedTuple):
    """A finished run's model, and its held-out loss (the training loss, if nothing is held out)."""

    model: Any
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
    source = {"name": images.name, "path": images.path, **source}
    config = _config(source, widths, components, lr, trainer, logger, minutes, seed)
    return run(images, config | {"out": out}).model


def learn_reversal(
    systems: Sequence[VectorSystem],
    initial: Any,
    *,
    minutes: float | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    widths: Sequence[int] = mlp.WIDTHS,
    components: int = mlp.COMPONENTS,
    lr: float = LEARNING_RATE,
    logger: str | dict[str, Any] = "tensorboard",
    **trainer: Any,
) -> Chain[mlp.MlpStep]:
    """Learn the reverse steps of systems from simulated paths. No density is needed.

    Args:
        systems: The forward steps, first to last.
        initial: Samples of x_0 as rows, or its law.
        out: A new or empty folder that keeps the run. By default nothing is kept.
        widths, components: As in `VectorModel`. The other arguments are those of `train`.
    """
    check_keys(trainer, (*TRAINER_KEYS, *inspect.signature(learn_reversal).parameters))
    data = PathDataModule(systems, initial, seed=seed, previews=out is not None)
    config = _config({}, widths, components, lr, trainer, logger, minutes, seed)
    with contextlib.ExitStack() as stack:
        if out is None and config["logger"].get("kind") == "tensorboard":
            out = stack.enter_context(tempfile.TemporaryDirectory())
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))  # It names the folder.
        return run(data, config | {"out": out}).model.chain(systems)


def run(data: ImageDataModule | PathDataModule, config: dict[str, Any]) -> Result:
    """Train on `data`, with settings laid out as in `configs/train.yaml`."""
    seed = config["seed"]
    check_integer("seed", seed, 0, 2**63 - 1)
    check_architecture(**config["model"])
    check_learning_rate(config["optimizer"]["lr"])
    check_logger(config["logger"])
    folder = unused_folder(config["out"], "runs")

    with _quiet_lightning(), contextlib.ExitStack() as stack:
        trainer = make_trainer(
            folder, config["minutes"], config["trainer"], small=isinstance(data, PathDataModule)
        )
        model = data.new_model(**config["model"])
        module = ReversalModule(model, config["optimizer"]["lr"], seed)
        print(
            f"{data.summary()}, on {trainer.strategy.root_device} in precision {trainer.precision}."
            f"\nFollow it in {folder / 'previews'}, or with: "
            f"{command_line('tensorboard', '--logdir', str(folder))}",
            flush=True,
        )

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
            _report(folder, data)
            raise SystemExit(stop.code or 1) from None

    if trainer.global_step == 0:
        raise RevgenError(
            "The trainer's limits allowed no update, so there is no model. Raise them."
        )
    _report(folder, data)
    metrics = trainer.callback_metrics
    loss = float(metrics.get("val/loss", metrics["train/loss"]))
    return Result(load(folder, trainer.strategy.root_device), loss)


def _config(
    data: Any,
    widths: Any,
    components: Any,
    lr: Any,
    trainer: Any,
    logger: Any,
    minutes: Any,
    seed: Any,
) -> dict[str, Any]:
    return {
        "data": data,
        "model": {"widths": widths, "components": components},
        "optimizer": {"lr": lr},
        "trainer": trainer,
        "logger": logger if isinstance(logger, dict) else {"kind": logger},
        "minutes": minutes,
        "seed": seed,
    }


def _report(folder: Path, data: ImageDataModule | PathDataModule) -> None:
    if previews := sorted((folder / "previews").glob("*.png")):
        print(f"Preview:   {previews[-1]}")
    if (folder / "model").is_dir():
        print(f"Results:   {folder}")
        if isinstance(data, ImageDataModule):
            print(f"Draw more: {command_line('revgen', 'sample', f'model={folder}')}")
        else:
            print(f"In Python: revgen.load({str(folder)!r}).chain(systems)")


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
