"""The guard against overfitting: the best EMA weights so far, and when they replace the last ones.

A checkpoint's entry `best` is empty until the first validation. After that, it holds the
`weights`, their `step`, their held-out `loss`, the `training` loss at that time, and the `latest`
held-out loss.
"""

import math
import sys
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch import Tensor

from revgen.training.divergence import Watch

CLEARLY_WORSE = 0.02
"""The rise of a loss that counts, as a fraction of the earlier loss, or of 1 if that is larger."""


class Best(Callback):
    """Keeps the EMA weights that had the lowest held-out loss.

    The first validation after a resume scores them again, because their stored loss may come from
    other batches: those of a format 1 checkpoint, or of another `limit_val_batches`.
    """

    def __init__(self, watch: Watch) -> None:
        self.watch, self.is_stale = watch, False
        self.best: dict[str, Any] = {}

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["best"] = self.best

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        self.best, self.is_stale = checkpoint["best"], bool(checkpoint["best"])

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.sanity_checking:
            return
        if self.is_stale:
            self.best["loss"] = float(
                trainer.strategy.reduce(module.validate(self.best["weights"]))
            )
            self.is_stale = False
        loss = float(trainer.callback_metrics["val/loss"])
        if loss <= self.best.get("loss", sys.float_info.max):
            weights = {k: w.to("cpu", copy=True) for k, w in module.average.state_dict().items()}
            self.best = {"step": trainer.global_step, "loss": loss, "weights": weights}
            self.best["training"] = self.watch.mean()
        if self.best:
            self.best["latest"] = loss


def has_worsened(state: dict[str, Any]) -> bool:
    """Whether the latest held-out loss is clearly above the lowest one."""
    return bool(best := state["best"]) and _is_clearly_above(best["latest"], best["loss"])


def is_unstable(state: dict[str, Any]) -> bool:
    """Whether the training loss has risen since the best weights. In overfitting it would not."""
    return _is_clearly_above(state["loss"], state["best"].get("training", math.inf))


def _is_clearly_above(loss: float, earlier: float) -> bool:
    return not loss <= earlier + CLEARLY_WORSE * max(1, abs(earlier))  # True for NaN.


def chosen_weights(state: dict[str, Any]) -> dict[str, Tensor]:
    """The weights to export: the last EMA, unless the best one is clearly better."""
    return state["best"]["weights"] if has_worsened(state) else last_weights(state)


def final_loss(state: dict[str, Any]) -> float:
    """The held-out loss of the chosen weights, or the training loss if nothing is held out."""
    return state["best"].get("loss" if has_worsened(state) else "latest", state["loss"])


def last_weights(state: dict[str, Any]) -> dict[str, Tensor]:
    """The EMA weights at the time of the checkpoint."""
    weights = state["state_dict"].items()
    return {k.removeprefix("average."): w for k, w in weights if k.startswith("average.")}
