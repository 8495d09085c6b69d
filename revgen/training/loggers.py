"""A run's dashboards: `metrics.csv` and TensorBoard always, and Weights & Biases by choice."""

import contextlib
import logging
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from PIL import Image

from revgen.errors import RevgenError, check_choice, check_keys
from revgen.training.folder import Run
from revgen.training.metrics import MetricsFile
from revgen.training.settings import nest
from revgen.training.wandb_run import WANDB_KEYS, wandb_run


def check_logger(config: dict[str, Any]) -> None:
    """Refuse a logger that does not exist, or keys that it does not have."""
    check_choice("logger", config.get("kind"), ("tensorboard", "wandb"))
    check_keys(config, ("kind", "artifact", *WANDB_KEYS), "logger.")
    check_choice("logger.artifact", config.get("artifact", False), (True, False))
    if config["kind"] != "wandb" and len(config) > 1:
        raise RevgenError("Only Weights & Biases takes logger keys. Add logger=wandb.")


class _Board(TensorBoardLogger):
    """TensorBoard opens its first two groups, which without `epoch` are `samples` and `train`."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        super().log_metrics({key: metrics[key] for key in metrics if key != "epoch"}, step)


@contextlib.contextmanager
def dashboards(run: Run, first_step: int) -> Iterator[list[Logger]]:
    """The run's loggers, which go on from `first_step`."""
    loggers: list[Logger] = [
        _Board(run.folder, "", "tensorboard", default_hp_metric=False, purge_step=first_step),
        MetricsFile(run.folder / "metrics.csv", first_step),
    ]
    with contextlib.ExitStack() as stack:
        if run.settings["logger.kind"] == "wandb":
            loggers.append(WandbLogger(experiment=stack.enter_context(wandb_run(run))))
        for logger in loggers:
            for name in ("log_metrics", "log_hyperparams", "save", "finalize"):
                setattr(logger, name, _survived(logger)(getattr(logger, name)))
        with _survived(board := loggers[0]):
            text = textwrap.indent(yaml.safe_dump(nest(run.settings), allow_unicode=True), "    ")
            board.experiment.add_text("config", text, first_step)  # type: ignore[attr-defined]
        yield loggers
        if isinstance(remote := loggers[-1], WandbLogger) and run.settings.get("logger.artifact"):
            with _survived(remote):
                model = run.folder.absolute() / "model"
                remote.experiment.log_artifact(model, f"model-{run.record.id}", "model")


@contextlib.contextmanager
def _survived(logger: Logger) -> Iterator[None]:
    """Report a logger's first failure, and let training go on."""
    try:
        yield
    except Exception as error:
        if not getattr(logger, "has_failed", False):
            logger.has_failed = True  # type: ignore[attr-defined]
            logging.getLogger(__name__).warning(
                "%s failed, and training goes on: %s", type(logger).__name__, error
            )


def log_numbers(trainer: Trainer, numbers: dict[str, float]) -> None:
    """Add to the numbers of the latest update, on every dashboard."""
    for logger in trainer.loggers:
        logger.log_metrics(numbers, trainer.global_step - 1)


def log_picture(trainer: Trainer, key: str, picture: Image.Image) -> None:
    """Show a picture on every dashboard, beside the numbers of the latest update."""
    step = trainer.global_step - 1
    for logger in trainer.loggers:
        with _survived(logger):
            if isinstance(logger, TensorBoardLogger):
                pixels = np.asarray(picture.convert("RGB"))
                logger.experiment.add_image(key, pixels, step, dataformats="HWC")
            elif isinstance(logger, WandbLogger):
                logger.log_image(key, [picture], step=step)


def log_histogram(trainer: Trainer, key: str, density: np.ndarray) -> None:
    """Show a density over equal bins of (0, 1) on every dashboard."""
    step, edges = trainer.global_step - 1, np.linspace(0, 1, len(density) + 1)
    for logger in trainer.loggers:
        with _survived(logger):
            if isinstance(logger, TensorBoardLogger):
                moments = [float(density @ (edges[1:] - edges[1] / 2) ** k) for k in range(3)]
                logger.experiment.add_histogram_raw(
                    key, 0, 1, *moments, edges[1:].tolist(), density.tolist(), step
                )
            elif isinstance(logger, WandbLogger):
                import wandb

                logger.log_metrics({key: wandb.Histogram(np_histogram=(density, edges))}, step)  # type: ignore[dict-item]


def flush(trainer: Trainer) -> None:
    """Write out the events that TensorBoard holds back, which a crash would lose."""
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            with _survived(logger):
                logger.experiment.flush()
