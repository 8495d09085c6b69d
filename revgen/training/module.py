"""The Lightning module, which trains a model's conditioner and keeps an average of its weights."""

import copy
import logging
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Timer
from torch import Tensor

from revgen.errors import RevgenError, check_number
from revgen.training.optimizer import MuonAdam

LEARNING_RATE = 6e-3
WARM_UP_STEPS = 40
DECAY_SHARE = 0.6
"""The learning rate falls linearly over this last share of the run."""
AVERAGE_POWER = 8
"""Update i weighs i^AVERAGE_POWER in the average, which so needs no warm-up and no length."""
MOST_SKIPPED = 10
"""So many updates in a row that are not finite end a run."""


class Diverged(RevgenError):
    """Training no longer gives finite numbers."""

    def __init__(self, step: int) -> None:
        super().__init__(f"Training diverged at step {step}: its updates are not finite.")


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
        model: The model to train: one of revgen's, or any module with a method
            `loss(examples, generator, labels)`.
        lr: The peak learning rate.
        seed: For the noise. A batch's noise depends on this, the rank and its place alone.

    Attributes:
        average: The model with averaged weights, which is the one to sample from and to save.
        skipped: How many of the latest updates, in a row, were left out as not finite.
    """

    def __init__(self, model: Any, lr: float = LEARNING_RATE, seed: int = 0) -> None:
        super().__init__()
        check_learning_rate(lr)
        self.model, self.lr, self.seed = model.requires_grad_(True).train(), lr, seed
        self.average = copy.deepcopy(model).requires_grad_(False)
        self.skipped = 0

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
        part = batch_idx % self.trainer.accumulate_grad_batches
        loss = self._loss(self.model, batch, self.global_step + 1, part)
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        loss = self.held_out_loss(self.average, batch, batch_idx)
        self.log("val/loss", loss, batch_size=len(examples_of(batch)), sync_dist=True)

    def held_out_loss(self, model: Any, batch: Any, batch_idx: int) -> Tensor:
        """The loss on a validation batch, with the same noise each time."""
        return self._loss(model, batch, 0, batch_idx)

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

        parameters = list(self.model.parameters())
        gradients = [p.grad for p in parameters if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        # Ranks have averaged their gradients by now, so all of them skip the same updates.
        self.skipped = 0 if norm.isfinite() else self.skipped + 1
        if self.skipped:
            optimizer.zero_grad()  # The optimiser passes over parameters without a gradient.
            logging.getLogger(__name__).warning(
                "Skipped step %d: not finite.", self.global_step + 1
            )
        elif self.trainer.gradient_clip_val is None:
            torch.nn.utils.clip_grads_with_norm_(parameters, 1.0, norm, foreach=True)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        share = 1 - (self.global_step / (self.global_step + 1)) ** (AVERAGE_POWER + 1)
        super().optimizer_step(*args, **kwargs)
        if self.skipped >= MOST_SKIPPED:
            raise Diverged(self.global_step + 1)
        if not self.skipped:
            with torch.no_grad():
                torch._foreach_lerp_(
                    list(self.average.parameters()), list(self.model.parameters()), share
                )

    def _loss(self, model: Any, batch: Any, *place: int) -> Tensor:
        key = np.random.SeedSequence(self.seed, spawn_key=(self.global_rank, *place))
        generator = torch.Generator(self.device).manual_seed(
            int(key.generate_state(1, np.uint64)[0])
        )
        labelled = isinstance(batch, list | tuple) and len(batch) > 1
        labels = batch[1] if labelled and getattr(model, "classes", None) else None
        return model.loss(examples_of(batch), generator, labels)


def examples_of(batch: Any) -> Tensor:
    """A batch without its labels."""
    return batch[0] if isinstance(batch, list | tuple) else batch
