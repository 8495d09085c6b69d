"""The Lightning module, which trains a model's conditioner and keeps an average of its weights."""

import copy
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Timer
from torch import Tensor

from revgen.errors import RevgenError, check_number
from revgen.learned.mlp import VectorModel
from revgen.learned.model import ImageModel
from revgen.training.optimizer import MuonAdam

LEARNING_RATE = 6e-3
WARM_UP_STEPS = 40
DECAY_SHARE = 0.6
"""The learning rate falls linearly over this last share of the run."""
AVERAGE_POWER = 8
"""Update i weighs i^AVERAGE_POWER in the average, which so needs no warm-up and no length."""


def check_learning_rate(lr: float) -> None:
    """Refuse a rate that cannot train."""
    check_number("optimizer.lr", lr, 1e-8, 1)


def check_precision(trainer: Trainer) -> None:
    """Refuse a precision that would reach the cdf's arithmetic."""
    if trainer.precision in ("16-true", "bf16-true"):
        raise RevgenError(
            f"trainer.precision={trainer.precision} takes the cdf below float32. Use bf16-mixed."
        )


class ReversalModule(LightningModule):
    """Trains a model under any Trainer, whose limit of time, steps or epochs shapes the rate.

    Args:
        model: The model to train.
        lr: The peak learning rate.
        seed: For the noise. A batch's noise depends on this, the rank and its place alone.

    Attributes:
        average: The model with averaged weights, which is the one to sample from and to save.
    """

    def __init__(
        self, model: ImageModel | VectorModel, lr: float = LEARNING_RATE, seed: int = 0
    ) -> None:
        super().__init__()
        check_learning_rate(lr)
        self.model, self.lr, self.seed = model.requires_grad_(True).train(), lr, seed
        self.average = copy.deepcopy(model).requires_grad_(False)

    @property
    def progress(self) -> float:
        """The share of the run that is done, by the nearest of the Trainer's limits."""
        trainer, shares = self.trainer, [0.0]
        if (steps := trainer.estimated_stepping_batches) > 0:
            shares.append(trainer.global_step / steps)
        for timer in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(timer, Timer) and (left := timer.time_remaining()) is not None:
                shares.append(timer.time_elapsed() / max(timer.time_elapsed() + left, 1e-9))
        return min(1.0, max(shares))

    def setup(self, stage: str) -> None:
        check_precision(self.trainer)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return MuonAdam(self.model, self.lr)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = self._loss(self.model, batch, self.current_epoch + 1, batch_idx)
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        loss = self._loss(self.average, batch, 0, batch_idx)
        self.log("val/loss", loss, batch_size=len(_examples(batch)), sync_dist=True)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        # Every rank must take the same step, and their clocks differ.
        left = 1 - self.trainer.strategy.broadcast(self.progress)
        rate = (
            self.lr
            * min(1, (self.global_step + 1) / WARM_UP_STEPS)
            * min(1, left / DECAY_SHARE + 0.02)
        )
        for group in optimizer.param_groups:
            group["lr"] = rate
        self.log("train/lr", rate)
        if self.trainer.gradient_clip_val is None:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        share = 1 - (self.global_step / (self.global_step + 1)) ** (AVERAGE_POWER + 1)
        super().optimizer_step(*args, **kwargs)
        with torch.no_grad():
            torch._foreach_lerp_(
                list(self.average.parameters()), list(self.model.parameters()), share
            )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["model"] = self.model.describe()

    def _loss(self, model: ImageModel | VectorModel, batch: Any, *place: int) -> Tensor:
        key = np.random.SeedSequence(self.seed, spawn_key=(self.global_rank, *place))
        generator = torch.Generator(self.device).manual_seed(
            int(key.generate_state(1, np.uint64)[0])
        )
        return model.loss(_examples(batch), generator)


def _examples(batch: Any) -> Tensor:
    return batch[0] if isinstance(batch, list | tuple) else batch
