"""A run's clock, its progress bar and its throughput."""

import sys
import time
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Timer
from tqdm import tqdm

from revgen.training.loader import examples_of

THROUGHPUT_SECONDS = 5


class Clock(Timer):
    """Lightning's Timer, which counts over all resumes, but without its power to stop the run.

    It could stop in the middle of an accumulated update. `Snapshots` stops between updates.
    """

    def on_fit_start(self, *_: Any, **__: Any) -> None:
        pass

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        pass


class _Bar(tqdm):
    monitor_interval = 0  # tqdm's monitor is a thread that would outlive the run.


class Progress(Callback):
    """One progress bar for the whole run. In a log file, it is redrawn every ten seconds."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.bar = _Bar(
            total=1.0,
            initial=module.progress,
            bar_format="{percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left{postfix}",
            mininterval=0.5 if sys.stderr.isatty() else 10,
            miniters=0,
            smoothing=0,
        )

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if self.bar.update(module.progress - self.bar.n):
            self._describe(trainer)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._describe(trainer)
        self.bar.close()

    def on_exception(self, *_: Any) -> None:
        if hasattr(self, "bar"):
            self.bar.close()

    def _describe(self, trainer: Trainer) -> None:
        loss = trainer.callback_metrics.get("val/loss")
        held_out = "" if loss is None else f", held-out loss {loss:.4f}"
        self.bar.set_postfix_str(f"step {trainer.global_step}{held_out}")


class Throughput(Callback):
    """Logs the training examples per second, summed over all devices."""

    def on_train_start(self, *_: Any) -> None:
        self.count, self.since = 0, time.monotonic()

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, _: Any, batch: Any, __: int
    ) -> None:
        self.count += len(examples_of(batch))
        if (seconds := time.monotonic() - self.since) > THROUGHPUT_SECONDS:
            rate = {"train/examples_per_second": trainer.world_size * self.count / seconds}
            for logger in trainer.loggers:
                logger.log_metrics(rate, trainer.global_step - 1)
            self.on_train_start()
