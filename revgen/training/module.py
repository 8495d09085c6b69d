"""The Lightning module, which trains a model's conditioner and keeps an average of its weights."""

import copy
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
from revgen.errors import RevgenError, check_choice, check_number
from revgen.images.model import ImageModel
from revgen.storage import migrations
from revgen.training.batches import examples_of
from revgen.training.divergence import Diverged
from revgen.training.gradients import Gradients
from revgen.training.optimizer import MuonAdam

LEARNING_RATE = 6e-3
WARM_UP_STEPS = 40
DECAY_SHARE = 0.6
"""The learning rate falls linearly over this last share of the run."""
AVERAGE_POWER = 8
"""Update i weighs i^AVERAGE_POWER in the average, which so needs no warm-up and no length."""
MOST_SKIPPED = 10
"""So many updates in a row that are not finite end a run."""
GUIDE_EVERY = 5
"""The guide trains in one of so many updates, on half the batch. It is meant to stay weak."""
COMPILED_MINUTES, COMPILED_STEPS = 20, 50_000
"""The least that must be left of a run for compiling, which takes minutes. Both are estimates."""


def check_optimizer(
    lr: float, weight_decay: float = 0.0, replay: bool = True, compile_blocks: bool | None = None
) -> None:
    """Refuse settings that cannot train."""
    check_number("optimizer.lr", lr, 1e-8, 1)
    check_number("optimizer.weight_decay", weight_decay, 0, 1)
    check_choice("optimizer.replay", replay, (True, False))
    check_choice("optimizer.compile_blocks", compile_blocks, (True, False, None))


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
        seed: A training batch's noise depends on this, the rank and the batch's place alone.
        weight_decay: Each update shrinks the wide matrices by this times the learning rate.
        replay: Whether an image model's updates on a GPU are replayed as CUDA graphs.
        compile_blocks: Whether those graphs hold compiled blocks. By default they do in long runs.
        muon: Without it, Adam trains the wide matrices too.

    Attributes:
        average: The model with averaged weights, which is the one to sample from and to save.
    """

    def __init__(
        self,
        model: Any,
        lr: float = LEARNING_RATE,
        seed: int = 0,
        weight_decay: float = 0.0,
        replay: bool = True,
        compile_blocks: bool | None = None,
        muon: bool = True,
    ) -> None:
        super().__init__()
        check_optimizer(lr, weight_decay, replay, compile_blocks)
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
        """How many of the latest updates, in a row, were left out as not finite."""
        return int(self.optimizer.skips[1]) if self.optimizer else 0

    @property
    def progress(self) -> float:
        """The share of the run that is done, by the nearest of the Trainer's limits."""
        trainer, shares = self.trainer, [0.0]
        if (steps := trainer.estimated_stepping_batches) > 0:
            shares.append(trainer.global_step / steps)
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
            for model in self.model, self.average:  # A user's script has built today's networks.
                model.set_networks(network, None, None)
                model.frequencies = ()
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
            loss = loss + (guide_loss - guide_loss.detach())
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
        """The loss on a validation batch, whose noise follows from the batch's number alone."""
        key = np.random.SeedSequence(batch_idx)
        if not isinstance(model, ImageModel):
            return model.loss(*self._arguments(batch, key, self.device))
        # Each kind of device draws other numbers from one seed, so these come from the CPU.
        like = torch.empty(0, dtype=torch.float32, device="cpu")
        with arithmetic(self.device, "float32"):
            inputs = model.loss_inputs(*self._arguments(batch, key, like.device), like=like)
            x_0, condition, noise = tree_map_only(Tensor, lambda x: x.to(model.temperature), inputs)
            return model(x_0, condition._replace(label=inputs[1].label), noise)

    @torch.no_grad()
    def average_loss(self, batches: Iterable[Any]) -> Tensor:
        """The average's loss on these batches, measured as in a validation."""
        moved = (move_data_to_device(batch, self.device) for batch in batches)
        losses = [self.held_out_loss(self.average, batch, i) for i, batch in enumerate(moved)]
        return torch.stack(losses).mean()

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
        self.log("train/lr", torch.full((), rate, device=self.device))  # A float would be copied.

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        step = self.global_step + 1
        if self.optimizer is not None:
            self.optimizer.average_share = 1 - (1 - 1 / step) ** (AVERAGE_POWER + 1)
        before = self.optimizer and self.optimizer.calls
        super().optimizer_step(*args, **kwargs)
        if self.optimizer is not None and self.optimizer.calls == before:
            self.optimizer.skips += 1  # The gradient scaler of 16-mixed has left the step out.
        if self.gradients is None or step % MOST_SKIPPED == 0:  # Reading waits for the device.
            self._check_skips(step)

    def on_train_end(self) -> None:
        self._check_skips(self.global_step)

    def _check_skips(self, step: int) -> None:
        total, in_a_row = map(int, self.optimizer.skips.tolist()) if self.optimizer else (0, 0)
        if new := total - self.reported_skips:
            which = f"{new} of the steps up to {step}" if self.gradients else f"step {step}"
            logging.getLogger(__name__).warning("Skipped %s: not finite.", which)
        self.reported_skips = total
        if in_a_row >= MOST_SKIPPED:
            raise Diverged(step)

    def _is_long(self) -> bool:
        """Whether enough of the run is left to repay compiling."""
        steps = self.trainer.estimated_stepping_batches
        enough = [steps < 0 or steps - self.global_step >= COMPILED_STEPS]
        return all(enough + [left >= 60 * COMPILED_MINUTES for _, left in self._clocks()])

    def _clocks(self) -> Iterator[tuple[float, float]]:
        """The seconds gone and left of each time limit."""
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
