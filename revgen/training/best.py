"""The guard against memorising: the best weights so far, and when they replace the last ones."""

import copy
import math
import sys
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from revgen.training.divergence import Watch

CLEARLY_WORSE = 0.02
"""A rise of the held-out loss, as a share of its lowest value, or of 1 if that is larger."""


class Best(Callback):
    """Keeps the averaged weights that had the lowest held-out loss.

    The first validation after a resume measures them again. Their stored loss may be of other
    batches: those of a format 1 checkpoint, or of another `limit_val_batches`.
    """

    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        self.best: dict[str, Any] = {}
        self.restored: torch.nn.Module | None = None
        self.losses: list[Tensor] = []

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["best"] = self.best

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        self.best = checkpoint["best"]
        if self.best:
            self.restored = copy.deepcopy(module.average).eval()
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
            self.best["training"] = self.watch.mean()
        if self.best:
            self.best["latest"] = loss


def has_worsened(state: dict[str, Any]) -> bool:
    """Whether the held-out loss is clearly above its lowest value."""
    return bool(best := state["best"]) and _is_clearly_above(best["latest"], best["loss"])


def is_unstable(state: dict[str, Any]) -> bool:
    """Whether the training loss has risen since the best weights, as it does not in memorising."""
    return _is_clearly_above(state["loss"], state["best"].get("training", math.inf))


def _is_clearly_above(loss: float, earlier: float) -> bool:
    return not loss <= earlier + CLEARLY_WORSE * max(1, abs(earlier))  # NaN is above all.


def chosen_weights(state: dict[str, Any]) -> dict[str, Tensor]:
    """The weights to sample from: the last average, unless the best one is clearly better."""
    return state["best"]["weights"] if has_worsened(state) else last_weights(state)


def final_loss(state: dict[str, Any]) -> float:
    """The held-out loss of the chosen weights, or the training loss if nothing is held out."""
    return state["best"].get("loss" if has_worsened(state) else "latest", state["loss"])


def last_weights(state: dict[str, Any]) -> dict[str, Tensor]:
    """The latest average."""
    weights = state["state_dict"].items()
    return {k.removeprefix("average."): w for k, w in weights if k.startswith("average.")}
