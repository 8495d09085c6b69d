"""The Lightning data module for systems on vectors: paths, simulated afresh for every batch."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from PIL import Image
from torch import Tensor
from torch.distributions import Distribution
from torch.utils.data import DataLoader

from revgen.core.laws import VectorLaw
from revgen.core.systems import VectorSystem, as_samples, as_systems, probe, run_forward, seeded
from revgen.errors import check_integer
from revgen.learned.mlp import VectorModel, as_table

BATCH_ROWS = 2048
"""A default batch holds about this many steps in all."""
EPOCH_BATCHES = 1000
VALIDATION_BATCHES = 16
HELD_OUT_EVERY = 20


class PathDataModule(LightningDataModule):
    """Batches of forward paths, for a `VectorModel`.

    Args:
        systems: The forward steps, first to last.
        initial: The law of x_0, or samples of it as rows, of which one in 20 is held out.
        batch_size: Paths in a batch. By default it follows the number of steps.
        seed: For the paths and the first weights.
        previews: Whether a run plots its calibration as it goes.
    """

    def __init__(
        self,
        systems: Sequence[VectorSystem],
        initial: Any,
        *,
        batch_size: int | None = None,
        seed: int = 0,
        previews: bool = True,
    ) -> None:
        super().__init__()
        self.systems, self.seed, self.previews = as_systems(systems), seed, previews
        self.batch_size = (
            max(32, BATCH_ROWS // (len(self.systems) + 1)) if batch_size is None else batch_size
        )
        check_integer("data.batch_size", self.batch_size, 1)
        self.paths = probe(self.systems, initial)
        self.sources: tuple[VectorLaw | Tensor, ...]
        if isinstance(initial, Distribution):
            self.sources = (VectorLaw("initial", initial),) * 2
        else:
            x = as_samples(initial)
            held = torch.randperm(len(x), generator=torch.Generator()) < len(x) // HELD_OUT_EVERY
            self.sources = x[~held], x[held] if held.any() else x

    def new_model(self, **architecture: Any) -> VectorModel:
        """An untrained model that suits the paths."""
        return VectorModel.for_paths(self.paths, seed=self.seed, **architecture)

    def summary(self) -> str:
        """What is trained on."""
        n = self.paths.x[0].shape[1]
        return f"Training on paths of {len(self.systems)} steps in {n} dimensions"

    def preview(self, model: VectorModel) -> Image.Image | None:
        """v against x_next on simulated paths, which is even once the model is right."""
        if not self.previews:
            return None
        from revgen.evaluation import plots  # Matplotlib is slow to import.

        return plots.as_picture(plots.calibration(model.chain(self.systems), self.paths))

    def train_dataloader(self) -> DataLoader[Any]:
        """New paths in every epoch."""
        return self._loader(range(EPOCH_BATCHES), held_out=False)

    def val_dataloader(self) -> DataLoader[Any]:
        """The same held-out paths each time."""
        return self._loader(range(VALIDATION_BATCHES), held_out=True)

    def _loader(self, indices: Any, held_out: bool) -> DataLoader[Any]:
        return DataLoader(indices, None, collate_fn=functools.partial(self._batch, held_out))

    def _batch(self, held_out: bool, index: Any) -> Tensor:
        epoch = 0 if held_out else 1 + (self.trainer.current_epoch if self.trainer else 0)
        key = np.random.SeedSequence(self.seed, spawn_key=(epoch, index))
        with seeded(int(key.generate_state(1)[0])):
            source = self.sources[held_out]
            if isinstance(source, VectorLaw):
                x = source.sample(self.batch_size).double()
            else:
                x = source[torch.randint(len(source), (self.batch_size,))]
            return as_table(run_forward(self.systems, x))
