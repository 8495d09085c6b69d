"""The Lightning module, which trains a model and keeps an EMA of its weights."""

import copy
import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torch.utils._pytree import tree_map_only

from revgen.core import graphs
from revgen.core.devices import arithmetic
from revgen.errors import RevgenError
from revgen.images.model import ImageModel
from revgen.images.sampling import Defaults
from revgen.settings import OptimizerSettings
from revgen.storage import migrations
from revgen.training.divergence import Diverged
from revgen.training.gradients import Gradients
from revgen.training.loader import examples_of
from revgen.training.optimizer import MuonAdam

WARM_UP_UPDATES = 40
DECAY_SHARE = 0.6
"""The learning rate falls linearly over this last share of the run."""
EMA_POWER = 8
"""The EMA weighs update i by i^EMA_POWER. Its window thus grows with the run, with no warm-up."""
MOST_SKIPPED = 10
"""A run ends after this many consecutive updates whose gradient is not finite."""
GUIDE_EVERY = 5
"""The guide is meant to stay weak, so it trains only in every fifth update, on half the batch."""
COMPILED_MINUTES, COMPILED_UPDATES = 20, 50_000
"""Compiling takes minutes, so it is done only if this much of a run is left. Both are estimates."""


def check_precision(trainer: Trainer) -> None:
    """Refuse a precision under which the cdf would be computed in 16 bits."""
    if trainer.precision in ("16-true", "bf16-true"):
        raise RevgenError(
            f"trainer.precision={trainer.precision} takes the cdf below float32. Use bf16-mixed."
        )


class ReversalModule(LightningModule):
    """Trains a model under any Trainer.

    The learning rate warms up, and decays towards the Trainer's limit of time, steps or epochs.

    Args:
        model: The model to train: one of revgen's, or any module with a method
            `loss(examples, generator, labels)`.
        lr: The peak learning rate.
        seed: The noise of a training batch depends only on this, the rank and the batch's number.
        weight_decay: Each update shrinks the wide matrices by this times the learning rate.
        replay: Whether an image model's updates on a GPU are replayed as CUDA graphs.
        compile_blocks: Whether those graphs hold compiled blocks. By default they do in long runs.
        muon: Whether Muon trains the wide matrices. Otherwise Adam trains all parameters.

    Attributes:
        average: The EMA of the model, which is the one to sample from and to save.
    """

    def __init__(
        self,
        model: Any,
        lr: float = OptimizerSettings.lr,
        seed: int = 0,
        weight_decay: float = OptimizerSettings.weight_decay,
        replay: bool = OptimizerSettings.replay,
        compile_blocks: bool | None = None,
        muon: bool = True,
    ) -> None:
        super().__init__()
        OptimizerSettings(lr, weight_decay, replay, compile_blocks)  # This checks them.
        model = model.unfreeze() if isinstance(model, ImageModel) else model.requires_grad_(True)
        self.model, self.average = model.train(), copy.deepcopy(model).requires_grad_(False)
        self.lr, self.seed, self.weight_decay, self.muon = lr, seed, weight_decay, muon
        self.replay, self.compile_blocks = replay, compile_blocks
        self.optimizer: MuonAdam | None = None
        self.gradients: Gradients | None = None
        self.guide_gradients: Gradients | None = None
        self.unreduced: list[Gradients] = []
        self.reported_skips = 0

    @property
    def skipped(self) -> int:
        """How many of the latest updates in a row were skipped for a non-finite gradient."""
        return int(self.optimizer.skips[1]) if self.optimizer else 0

    @property
    def progress(self) -> float:
        """The share of the run that is done, by the nearest of the Trainer's limits."""
        trainer, shares = self.trainer, [0.0]
        if (updates := trainer.estimated_stepping_batches) > 0:
            shares.append(trainer.global_step / updates)
        shares += [gone / max(gone + left, 1e-9) for gone, left in self._clocks()]
        return min(1.0, max(shares))

    def setup(self, stage: str) -> None:
        check_precision(self.trainer)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.optimizer = MuonAdam(
            self.model,
            self.lr,
            self.weight_decay,
            self.average,
            clips=self.trainer.gradient_clip_val is None,
            bfloat16=self.trainer.precision == "bf16-mixed",
            muon=self.muon,
        )
        self.reported_skips = 0
        return self.optimizer

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        network = migrations.network_of(checkpoint["state_dict"])
        if network is not None and self.model.architecture["network"]["name"] != network["name"]:
            components = migrations.components_of(checkpoint["state_dict"])
            for model in self.model, self.average:  # The user's script built a newer network.
                model.spec = model.spec._replace(components=components)
                model.set_networks(network, None, None)
                model.frequencies, model.defaults = (), Defaults(1.5, 1)
            self.average.requires_grad_(False)
        checkpoint.update(migrations.checkpoint(checkpoint))

    def on_train_start(self) -> None:
        self.average.eval()
        # 16-mixed scales the loss before the backward pass, and FSDP replaces the weights.
        suits = self.trainer.precision in ("32-true", "bf16-mixed") and isinstance(
            self.trainer.strategy, SingleDeviceStrategy | DDPStrategy
        )
        self.gradients = self.guide_gradients = None
        if not isinstance(self.model, ImageModel):
            return
        if self.replay and suits and graphs.can_record(self.device) and self.optimizer is not None:
            compiles = self._is_long() if self.compile_blocks is None else self.compile_blocks
            self.gradients = Gradients(self.model, of_guide=False, records=True, compiles=compiles)
            self.optimizer.record()
        if self.model.guide is not None:
            records = self.gradients is not None
            self.guide_gradients = Gradients(self.model, of_guide=True, records=records)

    def teardown(self, stage: str) -> None:
        # Their graphs hold the memory of a whole update.
        self.gradients = self.guide_gradients = None
        if self.optimizer is not None:
            self.optimizer.graphs = None

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        accumulated = self.trainer.accumulate_grad_batches
        place = self.global_rank, self.global_step + 1, batch_idx % accumulated
        key = np.random.SeedSequence(self.seed, spawn_key=place)
        arguments = self._arguments(batch, key, self.device)
        if self.gradients is None:
            loss = self.model.loss(*arguments)
        else:
            loss = self.gradients.loss(*self.model.loss_inputs(*arguments))
        self.log("train/loss", loss)
        computed = [self.gradients]
        if self.guide_gradients is not None and self.global_step % GUIDE_EVERY == 0:
            half = tree_map_only(Tensor, lambda x: x[::2], arguments)
            guide_loss = self.guide_gradients.loss(*self.model.loss_inputs(*half))
            loss = loss + (guide_loss - guide_loss.detach())  # Adds its gradient, not its value.
            computed.append(self.guide_gradients)
        ends_update = (batch_idx + 1) % accumulated == 0 or self.trainer.is_last_batch
        self.unreduced = list(filter(None, computed)) if ends_update else []
        return loss

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        super().backward(loss, *args, **kwargs)
        for gradients in self.unreduced if self.trainer.world_size > 1 else ():
            gradients.average_over_ranks()
        self.unreduced = []

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        loss = self.held_out_loss(self.average, batch, batch_idx)
        self.log("val/loss", loss, batch_size=len(examples_of(batch)), sync_dist=True)

    def held_out_loss(self, model: Any, batch: Any, batch_idx: int) -> Tensor:
        """The loss on a validation batch, with noise that depends only on the batch's number."""
        key = np.random.SeedSequence(batch_idx)
        if not isinstance(model, ImageModel):
            return model.loss(*self._arguments(batch, key, self.device))
        # The same seed gives different noise on each kind of device, so it is drawn on the CPU.
        like = torch.empty(0, dtype=torch.float32, device="cpu")
        with arithmetic(self.device, "float32"):
            inputs = model.loss_inputs(*self._arguments(batch, key, like.device), like=like)
            x_0, condition, noise = tree_map_only(Tensor, lambda x: x.to(model.like), inputs)
            return model(x_0, condition._replace(label=inputs[1].label), noise)

    @torch.no_grad()
    def mean_loss(self, model: Any, batches: Iterable[Any]) -> Tensor:
        """A model's loss on these batches, computed as in a validation."""
        precision = self.trainer.precision_plugin
        moved = (move_data_to_device(precision.convert_input(b), self.device) for b in batches)
        with precision.val_step_context():
            return torch.stack(
                [self.held_out_loss(model, b, i) for i, b in enumerate(moved)]
            ).mean()

    def validate(self, weights: dict[str, Tensor]) -> Tensor:
        """The held-out loss that the EMA would have with other weights."""
        loader: Any = self.trainer.val_dataloaders
        batches = itertools.islice(loader, int(self.trainer.num_val_batches[0]))
        return self.mean_loss(self.with_weights(weights), batches)

    def with_weights(self, weights: dict[str, Tensor]) -> Any:
        """A copy of the EMA model with other weights."""
        model = copy.deepcopy(self.average).eval()
        model.load_state_dict(weights)
        return model

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        # All ranks need the same learning rate, but their clocks differ.
        left = 1 - self.trainer.strategy.broadcast(self.progress)
        rate = (
            self.lr
            * min(1, (self.global_step + 1) / WARM_UP_UPDATES)
            * min(1, left / DECAY_SHARE + 0.02)
        )
        for group in optimizer.param_groups:
            group["lr"] = rate
        # Lightning would copy a float to the device, which waits for it.
        self.log("train/lr", torch.full((), rate, device=self.device))

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        update = self.global_step + 1
        if self.optimizer is not None:
            self.optimizer.ema_rate = 1 - (1 - 1 / update) ** (EMA_POWER + 1)
        before = self.optimizer and self.optimizer.calls
        super().optimizer_step(*args, **kwargs)
        if self.optimizer is not None and self.optimizer.calls == before:
            self.optimizer.skips += 1  # The gradient scaler of 16-mixed has skipped the update.
        if self.gradients is None or update % MOST_SKIPPED == 0:  # Reading waits for the device.
            self._check_skips(update)

    def on_train_end(self) -> None:
        self._check_skips(self.global_step)

    def _check_skips(self, update: int) -> None:
        total, in_a_row = map(int, self.optimizer.skips.tolist()) if self.optimizer else (0, 0)
        if new := total - self.reported_skips:
            which = f"{new} of the steps up to {update}" if self.gradients else f"step {update}"
            logging.getLogger(__name__).warning("Skipped %s: not finite.", which)
        self.reported_skips = total
        if in_a_row >= MOST_SKIPPED:
            raise Diverged(update)

    def _is_long(self) -> bool:
        """Whether enough of the run is left to repay compiling."""
        updates = self.trainer.estimated_stepping_batches
        enough = [updates < 0 or updates - self.global_step >= COMPILED_UPDATES]
        return all(enough + [left >= 60 * COMPILED_MINUTES for _, left in self._clocks()])

    def _clocks(self) -> Iterator[tuple[float, float]]:
        """The elapsed and the remaining seconds of each time limit."""
        for timer in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(timer, Timer) and (left := timer.time_remaining()) is not None:
                yield timer.time_elapsed(), left

    def _arguments(self, batch: Any, key: np.random.SeedSequence, device: Any) -> tuple[Any, ...]:
        """The arguments of a model's `loss`, with a generator on this device."""
        generator = torch.Generator(device).manual_seed(int(key.generate_state(1, np.uint64)[0]))
        _, *others = batch if isinstance(batch, list | tuple) else [batch]
        labels = others[0] if others and getattr(self.model, "classes", None) else None
        given = others[1:2] if getattr(self.model, "given_space", None) else []
        return examples_of(batch), generator, labels, *given
