"""Batches that follow from their number alone, so that a resumed run sees the same ones."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils._pytree import tree_map

from revgen.core.threads import in_thread
from revgen.errors import RevgenError


@dataclasses.dataclass
class Batches:
    """A loader whose epochs are stretches of one endless sequence of batches.

    Attributes:
        make: Gives a batch from its number.
        length: Batches in an epoch.
        trainer: If given, an epoch starts at the trainer's next update and holds whole updates.
        ahead: Whether a thread makes the next batches meanwhile, in pinned memory.
    """

    make: Callable[[int], Any]
    length: int
    trainer: Trainer | None = None
    ahead: bool = False

    def __len__(self) -> int:
        per_update = self.trainer.accumulate_grad_batches if self.trainer else 1
        return math.ceil(self.length / per_update) * per_update

    def __iter__(self) -> Iterator[Any]:
        trainer = self.trainer
        first = trainer.global_step * trainer.accumulate_grad_batches if trainer else 0
        numbers = range(first, first + len(self))
        yield from in_thread(self._pinned, numbers) if self.ahead else map(self.make, numbers)

    def _pinned(self, number: int) -> Any:
        """A batch from which a copy to the GPU does not wait for the work before it."""
        device = self.trainer.strategy.root_device if self.trainer else None
        with torch.cuda.device(device):  # A new thread would start out on the first GPU.
            return tree_map(torch.Tensor.pin_memory, self.make(number))


def examples_of(batch: Any) -> Tensor:
    """A batch without its labels."""
    return batch[0] if isinstance(batch, list | tuple) else batch


def own_rows(trainer: Trainer | None, batch_size: int) -> slice:
    """This process's part of a batch, which all devices share."""
    rank, devices = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
    if batch_size < devices:
        raise RevgenError(f"data.batch_size={batch_size} is shared by {devices} devices. Raise it.")
    return slice(rank, None, devices)
