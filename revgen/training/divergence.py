"""Whether training has blown up, judged by its loss."""

import itertools
import math
import statistics
from collections import deque
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from revgen.errors import RevgenError
from revgen.images.model import ImageModel
from revgen.training.batches import examples_of

BLOCK = 10
"""The losses are read after so many updates, because reading waits for the device."""
PATIENCE = 100
"""A run ends once nine in ten of so many losses are raised. A shorter spike only delays saves."""
RAISED, WILD = 1, 10
"""Rises above the usual loss, as multiples of it, or of 1 if that is larger."""
CHECKED_IMAGES = 1024


class Diverged(RevgenError):
    """Training has blown up."""

    def __init__(self, step: int, cause: str = "its updates are not finite") -> None:
        super().__init__(f"Training diverged at step {step}: {cause}.")


class Watch(Callback):
    """Compares the latest training losses with the usual one. All ranks must ask it together.

    The usual loss is the lowest value that a whole block of updates has stayed under, so it allows
    for the noise of small batches. Until there is such a block, it is the first loss.
    """

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.trainer, self.step = trainer, trainer.global_step
        self.parts: list[Tensor] = []
        self.unread: list[Tensor] = []
        self.losses: deque[float] = deque(maxlen=PATIENCE)
        self.count, self.first, self.lowest = 0, math.inf, math.inf

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        self.parts.append(outputs["loss"])  # Lightning has divided it by the number of parts.
        if trainer.global_step > self.step:
            self.unread.append(torch.stack(self.parts).sum())
            self.step, self.parts = trainer.global_step, []
            if self.step % BLOCK == 0 and sum(self._above(RAISED, PATIENCE)) >= 0.9 * PATIENCE:
                raise self._diverged()

    def check_end(self, module: Any) -> None:
        """Refuse to finish a run in the middle of a blow-up."""
        if all(self._above(WILD, 2)) or (
            sum(self._above(RAISED, BLOCK)) > BLOCK / 2 and not self.is_calm()
        ):
            raise self._diverged()
        if loss := self.wild_average(module):
            raise self._diverged(loss)

    def wild_average(self, module: Any) -> float | None:
        """The loss of an image model's average on training images, if that is wild.

        Weights can blow up on images so rare that no recent batch had one. The held-out loss shows
        that, but it also shows memorising, which only the training images tell apart from it.
        """
        trainer = self.trainer
        held_out = float(trainer.callback_metrics.get("val/loss", -math.inf))
        if not isinstance(module.average, ImageModel) or not self._is_above(held_out, WILD):
            return None
        loader: Any = trainer.train_dataloader
        count = math.ceil(CHECKED_IMAGES / len(examples_of(next(iter(loader)))))
        loss = float(trainer.strategy.reduce(module.average_loss(itertools.islice(loader, count))))
        return loss if self._is_above(loss, WILD) else None

    def is_calm(self, rise: float = RAISED) -> bool:
        """Whether the latest losses show weights that are fit to be saved."""
        return not any(self._above(rise, 3))

    def mean(self) -> float:
        """The mean of the latest finite losses."""
        self._read()
        return statistics.fmean([x for x in self.losses if x < math.inf] or [math.nan])

    @property
    def _usual(self) -> float:
        return self.lowest if self.lowest < math.inf else self.first

    def _above(self, rise: float, count: int) -> list[bool]:
        """Which of the latest `count` losses have risen so far. Missing ones have not."""
        self._read()
        return [self._is_above(x, rise) for x in [*count * [-math.inf], *self.losses][-count:]]

    def _is_above(self, loss: float, rise: float) -> bool:
        return not loss < self._usual + rise * max(1, abs(self._usual))  # NaN is above all.

    def _read(self) -> None:
        if not self.unread:
            return
        losses, self.unread = self.trainer.strategy.reduce(torch.stack(self.unread)), []
        for loss in losses.tolist():
            self.losses.append(loss if math.isfinite(loss) else math.inf)
            self.count += 1
            if self.first == math.inf:
                self.first = self.losses[-1]
            if self.count % BLOCK == 0:
                highest = max(list(self.losses)[-BLOCK:])
                if not self._is_above(highest, WILD):
                    self.lowest = min(self.lowest, highest)

    def _diverged(self, loss: float | None = None) -> Diverged:
        finite = [x for x in list(self.losses)[-BLOCK:] if x < math.inf]
        if self._is_above(loss := loss or max(finite, default=-math.inf), RAISED):
            return Diverged(self.step, f"its loss rose from {self._usual:.2g} to {loss:.2g}")
        return Diverged(self.step, "its loss is not finite")
