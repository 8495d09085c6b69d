"""The Lightning data module for systems on vectors: paths, simulated afresh for every batch."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.distributions import Distribution

from revgen.errors import check_integer
from revgen.systems.forward import VectorSystem
from revgen.systems.laws import VectorLaw
from revgen.systems.mlp import VectorModel, as_table
from revgen.systems.simulation import as_samples, as_systems, probe, run_forward, seeded
from revgen.systems.support import state_bounds
from revgen.systems.witness import Witness
from revgen.training.data_interface import DataModule, Options
from revgen.training.loader import TrainingLoader, ValidationLoader, own_rows

BATCH_ROWS = 8192
"""A default batch holds about this many states, over all of its paths."""
EPOCH_BATCHES = 1000
VALIDATION_BATCHES = 16
HELD_OUT_EVERY = 20


class PathDataModule(DataModule):
    """Batches of forward paths, for a `VectorModel`.

    Args:
        systems: The forward steps, first to last.
        initial: The law of x_0, or samples of it as rows, of which one in 20 is held out.
        batch_size: Paths in a batch, on all devices. The default depends on their length.
        seed: For the paths and the first weights.
    """

    has_small_model = True

    def __init__(
        self,
        systems: Sequence[VectorSystem],
        initial: Any,
        *,
        batch_size: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.systems, self.seed = as_systems(systems), seed
        self.batch_size = _default_batch(self.systems) if batch_size is None else batch_size
        check_integer("data.batch_size", self.batch_size, 1)
        self.paths = probe(self.systems, initial)[1]
        self.bounds = state_bounds(self.systems, initial, self.paths)
        self.sources: tuple[VectorLaw | Tensor, ...]
        if isinstance(initial, Distribution):
            self.sources = (VectorLaw("initial", initial),) * 2
        else:
            x = as_samples(initial)
            held = torch.randperm(len(x), generator=torch.Generator()) < len(x) // HELD_OUT_EVERY
            self.sources = x[~held], x[held] if held.any() else x

    @property
    def fingerprint(self) -> str:
        """A hash of the paths' moments, which are rounded so that all machines agree."""
        moments = torch.cat(torch.std_mean(as_table(self.paths), 0)).flatten().tolist()
        return hashlib.sha256(str([f"{round(m, 9):.4g}" for m in moments]).encode()).hexdigest()

    def new_model(self, **architecture: Any) -> VectorModel:
        """An untrained model that suits the paths."""
        return VectorModel.for_paths(
            self.paths,
            Witness.of(self.systems, self.paths, self.bounds),
            seed=self.seed,
            **architecture,
        )

    def untrained(self, options: Options, *_: Any) -> tuple[VectorModel, Options]:
        given = {key: options[key] for key in ("widths", "components") if options[key] is not None}
        return self.new_model(**given), {}

    def choices(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size}

    def summary(self) -> str:
        return (
            f"Training on paths of {len(self.systems) + 1} states in R^{self.paths.x[0].shape[1]}"
        )

    def preview(self, model: VectorModel) -> Image.Image:
        """A plot of v against x_next on simulated paths. It is uniform if the model is right."""
        from revgen.figures import to_pillow  # Matplotlib is slow to import.
        from revgen.systems import plots

        return to_pillow(plots.calibration(model.chain(self.systems), self.paths))

    def train_dataloader(self) -> TrainingLoader:
        """New paths in every batch."""
        return TrainingLoader(functools.partial(self._batch, False), EPOCH_BATCHES, self.trainer)

    def val_dataloader(self) -> ValidationLoader:
        """The same held-out paths for every seed, batch size and rank, so that losses compare."""
        return ValidationLoader(functools.partial(self._batch, True), VALIDATION_BATCHES)

    def _batch(self, held_out: bool, number: int) -> Tensor:
        seed, rows = self.seed, range(self.batch_size)[own_rows(self.trainer, self.batch_size)]
        if held_out:
            seed, rows = 0, range(_default_batch(self.systems))
        key = np.random.SeedSequence(seed, spawn_key=(held_out, number, rows.start))
        with seeded(int(key.generate_state(1)[0])):
            source = self.sources[held_out]
            if isinstance(source, VectorLaw):
                x = source.sample(len(rows)).double()
            else:
                x = source[torch.randint(len(source), (len(rows),))]
            return as_table(run_forward(self.systems, x))


def _default_batch(systems: Sequence[VectorSystem]) -> int:
    return max(32, BATCH_ROWS // (len(systems) + 1))
