"""A run's clock, its progress bar and its throughput."""

import sys
import time
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Timer
from tqdm import tqdm

from revgen.training.batches import examples_of
from revgen.training.loggers import log_numbers

THROUGHPUT_SECONDS = 5


class Clock(Timer):
    """The time spent training, over all resumes. It leaves stopping to `Snapshots`."""

    def on_fit_start(self, *_: Any, **__: Any) -> None:
        pass

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        pass


class _Bar(tqdm):
    monitor_interval = 0  # tqdm's monitor is a thread that would outlive the run.


class Progress(Callback):
    """One bar for the whole run, with the time left. In a log file it moves every ten seconds."""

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
    """Logs the examples trained on in a second, on all devices together."""

    def on_train_start(self, *_: Any) -> None:
        self.count, self.since = 0, time.monotonic()

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, _: Any, batch: Any, __: int
    ) -> None:
        self.count += len(examples_of(batch))
        if (seconds := time.monotonic() - self.since) > THROUGHPUT_SECONDS:
            log_numbers(
                trainer, {"train/examples_per_second": trainer.world_size * self.count / seconds}
            )
            self.on_train_start()
