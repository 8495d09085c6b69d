"""A run's dashboards: `metrics.csv` and TensorBoard always, and Weights & Biases by choice."""

import contextlib
import io
import json
import logging
import textwrap
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
from tensorboard.plugins.hparams.summary_v2 import hparams_pb  # type: ignore[import-untyped]
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

from revgen.errors import RevgenError, check_choice, check_keys
from revgen.storage.output import write_whole
from revgen.training.folder import Run
from revgen.training.metrics import MetricsFile
from revgen.training.settings import nest, without_paths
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
        stack.callback((board := loggers[0]).finalize, "closed")  # That ends its thread.
        with _survived(board):
            config = yaml.safe_dump(without_paths(nest(run.settings)), allow_unicode=True)
            text = textwrap.indent(config, "    ")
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


def log_picture(trainer: Trainer, key: str, picture: Image.Image, private: bool) -> None:
    """Show a picture beside the numbers of the latest update. A `private` one is not uploaded."""
    step = trainer.global_step - 1
    for logger in trainer.loggers:
        with _survived(logger):
            if isinstance(logger, TensorBoardLogger):
                pixels = np.asarray(picture.convert("RGB"))
                logger.experiment.add_image(key, pixels, step, dataformats="HWC")
            elif isinstance(logger, WandbLogger) and not private:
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


def log_hparams(run: Run, step: int, loss: float) -> None:
    """Give a finished run its row in TensorBoard's HPARAMS tab.

    TensorBoard keeps the first settings that it reads, so an extended run replaces this file.
    """
    settings = without_paths(run.settings).items()
    plain = {k: v if isinstance(v, str | int | float) else json.dumps(v) for k, v in settings}
    row = hparams_pb(plain, trial_id=f"{run.folder.absolute().name} {run.record.id}")
    row.value.add(tag="val/final_loss", simple_value=loss)
    event = Event(wall_time=time.time(), step=step - 1, summary=row)
    RecordWriter(content := io.BytesIO()).write(event.SerializeToString())
    write_whole(run.folder / "tensorboard/hparams/events.out.tfevents.0", content.getvalue())


def flush(trainer: Trainer) -> None:
    """Write out the events that TensorBoard holds back, which a crash would lose."""
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            with _survived(logger):
                logger.experiment.flush()
