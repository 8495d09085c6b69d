"""What a run shows and saves while it trains."""

import sys
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from tqdm.auto import tqdm

from revgen.errors import RevgenError
from revgen.learned import files
from revgen.output import whole_file
from revgen.training.loggers import log_picture

SNAPSHOTS = 5
LONGEST_GAP_SECONDS = 600


class Progress(Callback):
    """One bar for the whole run, with the time left. In a log file it moves every ten seconds."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.bar = tqdm(
            total=1.0,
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


class Snapshots(Callback):
    """Saves the model, a checkpoint and a preview: five times a run, and every ten minutes."""

    def __init__(self, folder: Path, checkpoints: bool) -> None:
        self.folder, self.checkpoints = folder, checkpoints
        self.progress, self.time = 0.0, time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        progress = module.progress
        if progress >= 1:
            trainer.should_stop = True  # Lightning then validates the final weights.
        elif (
            int(progress * SNAPSHOTS) > int(self.progress * SNAPSHOTS)
            or time.monotonic() - self.time > LONGEST_GAP_SECONDS
        ):
            self.progress, self.time = progress, time.monotonic()
            self._snapshot(trainer, module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._snapshot(trainer, module)

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt | SystemExit) and trainer.global_step > 0:
            self._export(trainer, module)

    def _snapshot(self, trainer: Trainer, module: Any) -> None:
        self._export(trainer, module)
        if self.checkpoints:
            with whole_file(self.folder / "checkpoints" / "last.ckpt") as path:
                trainer.save_checkpoint(path, weights_only=False)
        preview = trainer.datamodule.preview(module.average)  # type: ignore[attr-defined]
        if preview is None:
            return
        with whole_file(self.folder / "previews" / f"{trainer.global_step:07d}.png") as path:
            preview.save(path, "PNG")
        log_picture(trainer, "samples", preview)

    def _export(self, trainer: Trainer, module: Any) -> None:
        weights = module.average.state_dict()
        if not torch.stack([weight.isfinite().all() for weight in weights.values()]).all():
            raise RevgenError(
                f"Training diverged before step {trainer.global_step}. Lower optimizer.lr. "
                f"Whatever {self.folder} holds was saved before that."
            )
        files.write(self.folder / "model", module.average.describe(), weights)
