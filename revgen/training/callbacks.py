"""A run's clock, its progress bar, and its best model so far."""

import copy
import sys
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Timer
from torch import Tensor
from tqdm import tqdm


class Clock(Timer):
    """The time spent training, over all resumes. It leaves stopping to `Snapshots`."""

    def on_fit_start(self, *_: Any, **__: Any) -> None:
        pass

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        pass


class Progress(Callback):
    """One bar for the whole run, with the time left. In a log file it moves every ten seconds."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.bar = tqdm(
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


class Best(Callback):
    """Keeps the averaged weights that had the lowest held-out loss.

    The first validation after a resume measures them again, because another device or batch size
    draws other noise, and losses compare only on the same noise.
    """

    def __init__(self) -> None:
        self.best: dict[str, Any] = {}
        self.restored: torch.nn.Module | None = None
        self.losses: list[Tensor] = []

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["best"] = self.best

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        self.best = checkpoint["best"]
        if self.best:
            self.restored = copy.deepcopy(module.average)
            self.restored.load_state_dict(self.best["weights"])

    def on_validation_batch_start(
        self, trainer: Trainer, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self.restored is not None and not trainer.sanity_checking:
            with trainer.precision_plugin.val_step_context():
                model = self.restored.to(module.device)
                self.losses.append(module.held_out_loss(model, batch, batch_idx))

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.sanity_checking:
            return
        if self.restored is not None:
            self.best["loss"] = float(trainer.strategy.reduce(torch.stack(self.losses).mean()))
            self.restored = None
        loss = float(trainer.callback_metrics["val/loss"])
        if loss <= self.best.get("loss", sys.float_info.max):
            weights = {k: w.to("cpu", copy=True) for k, w in module.average.state_dict().items()}
            self.best = {"step": trainer.global_step, "loss": loss, "weights": weights}
        if self.best:
            self.best["latest"] = loss
