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
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
from tensorboard.plugins.hparams.summary_v2 import hparams_pb  # type: ignore[import-untyped]
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

from revgen.storage.output import write_whole
from revgen.storage.runs import flatten
from revgen.training.folder import Run
from revgen.training.metrics import MetricsFile
from revgen.training.wandb_run import wandb_run


class Dashboards(Logger):
    """One logger that passes everything on to the run's loggers, while it is `opened`.

    The first failure of each logger is reported, and no failure ends training.
    """

    name, version = "", "tensorboard"  # A user's ModelCheckpoint infers its folder from these.

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run
        self.loggers: list[Any] = []
        self.failed: set[Logger] = set()

    @property
    def experiment(self) -> Any:
        """TensorBoard's SummaryWriter, which callbacks expect as `trainer.logger.experiment`."""
        return self.loggers[0].experiment

    @contextlib.contextmanager
    def opened(self, first_update: int) -> Iterator["Dashboards"]:
        """Start the loggers, and drop what a crashed run logged from `first_update` on."""
        run, folder = self.run, self.run.folder
        board = TensorBoardLogger(
            folder, self.name, self.version, default_hp_metric=False, purge_step=first_update
        )
        self.loggers = [board, MetricsFile(folder / "metrics.csv", first_update)]
        with contextlib.ExitStack() as stack:
            if uses_wandb := run.settings.logger.kind == "wandb":
                self.loggers.append(WandbLogger(experiment=stack.enter_context(wandb_run(run))))
            stack.callback(self.finalize, "closed")  # This ends TensorBoard's thread.
            with self._guarded(board):
                config = yaml.safe_dump(run.public_config(), allow_unicode=True)
                self.experiment.add_text("config", textwrap.indent(config, "    "), first_update)
            yield self
            if uses_wandb and run.settings.logger.artifact:
                with self._guarded(remote := self.loggers[-1]):
                    model = folder.absolute() / "model"
                    remote.experiment.log_artifact(model, f"model-{run.record.id}", "model")

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        # TensorBoard unfolds its first two groups, which without `epoch` are `samples` and `train`.
        shown = {key: value for key, value in metrics.items() if key != "epoch"}
        for logger in self.loggers:
            with self._guarded(logger):
                logger.log_metrics(shown if logger is self.loggers[0] else metrics, step)

    def log_picture(self, key: str, picture: Image.Image, step: int, private: bool) -> None:
        """Show a picture. A `private` one is not uploaded."""
        for logger in self.loggers:
            with self._guarded(logger):
                if isinstance(logger, TensorBoardLogger):
                    pixels = np.asarray(picture.convert("RGB"))
                    logger.experiment.add_image(key, pixels, step, dataformats="HWC")
                elif isinstance(logger, WandbLogger) and not private:
                    logger.log_image(key, [picture], step=step)

    def log_histogram(self, key: str, density: np.ndarray, step: int) -> None:
        """Show a density over equal bins of (0, 1)."""
        edges = np.linspace(0, 1, len(density) + 1)
        for logger in self.loggers:
            with self._guarded(logger):
                if isinstance(logger, TensorBoardLogger):
                    moments = [float(density @ (edges[1:] - edges[1] / 2) ** k) for k in range(3)]
                    logger.experiment.add_histogram_raw(
                        key, 0, 1, *moments, edges[1:].tolist(), density.tolist(), step
                    )
                elif isinstance(logger, WandbLogger):
                    import wandb

                    histogram: Any = wandb.Histogram(np_histogram=(density, edges))
                    logger.log_metrics({key: histogram}, step)

    def log_hyperparams(self, params: Any, *_: Any, **__: Any) -> None:
        self._call("log_hyperparams", params)

    def save(self) -> None:
        self._call("save")

    def finalize(self, status: str) -> None:
        self._call("finalize", status)

    def flush(self) -> None:
        """Write the events that TensorBoard has buffered, which a crash would lose."""
        with self._guarded(self.loggers[0]):
            self.experiment.flush()

    def _call(self, method: str, *arguments: Any) -> None:
        for logger in self.loggers:
            with self._guarded(logger):
                getattr(logger, method)(*arguments)

    @contextlib.contextmanager
    def _guarded(self, logger: Logger) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if logger not in self.failed:
                self.failed.add(logger)
                logging.getLogger(__name__).warning(
                    "%s failed, and training goes on: %s", type(logger).__name__, error
                )


def log_hparams(run: Run, updates: int, loss: float) -> None:
    """Give a finished run its row in TensorBoard's HPARAMS tab.

    TensorBoard keeps the first settings that it reads. So the row has an event file of its own,
    which is replaced when the run is extended.
    """
    settings = flatten(run.public_config()).items()
    plain = {k: v if isinstance(v, str | int | float) else json.dumps(v) for k, v in settings}
    row = hparams_pb(plain, trial_id=f"{run.folder.absolute().name} {run.record.id}")
    row.value.add(tag="val/final_loss", simple_value=loss)
    event = Event(wall_time=time.time(), step=updates - 1, summary=row)
    RecordWriter(content := io.BytesIO()).write(event.SerializeToString())
    write_whole(run.folder / "tensorboard/hparams/events.out.tfevents.0", content.getvalue())
