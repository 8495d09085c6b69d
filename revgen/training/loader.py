"""Loaders whose batches depend only on their number, so that a resumed run sees the same ones."""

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
class ValidationLoader:
    """Yields `make(0)` to `make(length - 1)` in every epoch and on every rank."""

    make: Callable[[int], Any]
    length: int

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return map(self.make, range(self.length))


@dataclasses.dataclass
class TrainingLoader:
    """Yields the endless sequence `make(0)`, `make(1)`, and so on, one epoch at a time.

    Its state is the number of its next batch. Under a Trainer, that number is inferred from the
    count of updates. This also resumes from the end of an epoch, where Lightning does not restore
    a loader's state, and from checkpoints of format 1, which hold none.

    Attributes:
        length: Batches in an epoch. Under a Trainer, it is rounded up to whole updates.
        prefetch: Whether a thread prepares the next batches in pinned memory.
    """

    make: Callable[[int], Any]
    length: int
    trainer: Trainer | None = None
    prefetch: bool = False
    position: int = 0

    def state_dict(self) -> dict[str, int]:
        if self.trainer:
            return {"position": self.trainer.global_step * self.trainer.accumulate_grad_batches}
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]

    def __len__(self) -> int:
        per_update = self.trainer.accumulate_grad_batches if self.trainer else 1
        return math.ceil(self.length / per_update) * per_update

    def __iter__(self) -> Iterator[Any]:
        numbers = range(first := self.state_dict()["position"], first + len(self))
        batches = in_thread(self._pinned, numbers) if self.prefetch else map(self.make, numbers)
        for number, batch in enumerate(batches, first):
            self.position = number + 1
            yield batch

    def _pinned(self, number: int) -> Any:
        """A batch in pinned memory, from which a copy to the GPU is asynchronous."""
        device = self.trainer.strategy.root_device if self.trainer else None
        with torch.cuda.device(device):  # A new thread would start out on the first GPU.
            return tree_map(torch.Tensor.pin_memory, self.make(number))


def examples_of(batch: Any) -> Tensor:
    """The images or paths of a batch, without its labels and inputs."""
    return batch[0] if isinstance(batch, list | tuple) else batch


def own_rows(trainer: Trainer | None, batch_size: int) -> slice:
    """This rank's rows of a batch, which is divided among all devices."""
    rank, devices = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
    if batch_size < devices:
        raise RevgenError(f"data.batch_size={batch_size} is shared by {devices} devices. Raise it.")
    return slice(rank, None, devices)
