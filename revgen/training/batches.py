"""Batches that follow from their number alone, so that a resumed run sees the same ones."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer

from revgen.errors import RevgenError


@dataclasses.dataclass
class Batches:
    """A loader whose epochs are stretches of one endless sequence of batches.

    Attributes:
        make: Gives a batch from its number.
        length: Batches in an epoch.
        trainer: If given, an epoch starts at the trainer's next update and holds whole updates.
    """

    make: Callable[[int], Any]
    length: int
    trainer: Trainer | None = None

    def __len__(self) -> int:
        per_update = self.trainer.accumulate_grad_batches if self.trainer else 1
        return math.ceil(self.length / per_update) * per_update

    def __iter__(self) -> Iterator[Any]:
        trainer = self.trainer
        first = trainer.global_step * trainer.accumulate_grad_batches if trainer else 0
        yield from map(self.make, range(first, first + len(self)))


def own_rows(trainer: Trainer | None, batch_size: int) -> slice:
    """This process's part of a batch, which all devices share."""
    rank, devices = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
    if batch_size < devices:
        raise RevgenError(f"data.batch_size={batch_size} is shared by {devices} devices. Raise it.")
    return slice(rank, None, devices)
