"""Detects from the training loss that a run has diverged."""

import itertools
import math
import statistics
from collections import deque
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from revgen.errors import RevgenError
from revgen.training.loader import examples_of

BLOCK = 10
"""Losses are read in blocks of this many updates, because reading waits for the device."""
PATIENCE = 100
"""A run ends once 90% of this many recent losses are raised. A shorter spike only delays saves."""
RAISED, WILD = 1, 10
"""How far above the usual loss a "raised" and a "wild" one is, in units of max(1, |usual|)."""


class Diverged(RevgenError):
    """Training has blown up."""

    def __init__(self, updates: int, cause: str = "its updates are not finite") -> None:
        super().__init__(f"Training diverged at step {updates}: {cause}.")


class Watch(Callback):
    """Compares the latest training losses with the usual one. All ranks must call it together.

    The usual loss is the lowest value that a whole block of updates has stayed under, so it allows
    for the noise of small batches. Until there is such a block, it is the first loss.

    Args:
        ema_check_size: How many training examples `wild_ema_loss` scores. 0 turns it off.
    """

    def __init__(self, ema_check_size: int = 0) -> None:
        self.ema_check_size = ema_check_size

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.trainer, self.updates = trainer, trainer.global_step
        self.parts: list[Tensor] = []
        self.unread: list[Tensor] = []
        self.losses: deque[float] = deque(maxlen=PATIENCE)
        self.count, self.first, self.lowest = 0, math.inf, math.inf

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        self.parts.append(outputs["loss"])  # Lightning has divided it by the accumulation.
        if trainer.global_step > self.updates:
            self.unread.append(torch.stack(self.parts).sum())
            self.updates, self.parts = trainer.global_step, []
            if self.updates % BLOCK == 0 and sum(self._above(RAISED, PATIENCE)) >= 0.9 * PATIENCE:
                raise self._diverged()

    def check_end(self, module: Any) -> None:
        """Refuse to finish a run in the middle of a blow-up."""
        if all(self._above(WILD, 2)) or (
            sum(self._above(RAISED, BLOCK)) > BLOCK / 2 and not self.is_calm()
        ):
            raise self._diverged()
        if loss := self.wild_ema_loss(module):
            raise self._diverged(loss)

    def wild_ema_loss(self, module: Any) -> float | None:
        """The EMA's loss on training examples, if that is wild. Otherwise None.

        Weights can blow up on images so rare that no recent batch had one. The held-out loss then
        turns wild, but it can also do so from overfitting. The training images tell these apart.
        """
        trainer = self.trainer
        held_out = float(trainer.callback_metrics.get("val/loss", -math.inf))
        if not self.ema_check_size or not self._is_above(held_out, WILD):
            return None
        loader: Any = trainer.train_dataloader
        count = math.ceil(self.ema_check_size / len(examples_of(next(iter(loader)))))
        loss = module.mean_loss(module.average, itertools.islice(loader, count))
        loss = float(trainer.strategy.reduce(loss))
        return loss if self._is_above(loss, WILD) else None

    def is_calm(self, rise: float = RAISED) -> bool:
        """Whether none of the last three losses has risen by `rise`, so that saving is safe."""
        return not any(self._above(rise, 3))

    def mean(self) -> float:
        """The mean of the latest finite losses."""
        self._read()
        return statistics.fmean([x for x in self.losses if x < math.inf] or [math.nan])

    @property
    def _usual(self) -> float:
        return self.lowest if self.lowest < math.inf else self.first

    def _above(self, rise: float, count: int) -> list[bool]:
        """For each of the last `count` losses, whether it is `rise` above the usual one."""
        self._read()
        return [self._is_above(x, rise) for x in [*count * [-math.inf], *self.losses][-count:]]

    def _is_above(self, loss: float, rise: float) -> bool:
        return not loss < self._usual + rise * max(1, abs(self._usual))  # True for NaN.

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
            return Diverged(self.updates, f"its loss rose from {self._usual:.2g} to {loss:.2g}")
        return Diverged(self.updates, "its loss is not finite")
