"""When a run validates, previews, saves and stops: between updates, and on all ranks at once."""

import signal
import sys
import time
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from revgen.errors import RevgenError
from revgen.evaluation.display import write_png
from revgen.training import checkpoint
from revgen.training.best import chosen_weights, last_weights
from revgen.training.callbacks import Clock
from revgen.training.checkpoint import Checkpoint
from revgen.training.dashboards import Dashboards
from revgen.training.data_interface import DataModule
from revgen.training.divergence import RAISED, WILD, Diverged, Watch
from revgen.training.folder import Run
from revgen.training.loader import examples_of
from revgen.training.signals import Listener

LONGEST_PREVIEW_GAP_SECONDS = 600
TRAINED_PER_VALIDATED = 50
"""Training examples for each validated one. This keeps validation near 2% of a run's time."""
LEAST_BATCH_COST = {"cpu": 0.5, "cuda": 4}
"""The least that a validation batch costs, in updates. A GPU replays only the updates."""
DIAGNOSTICS_SHARE = 0.02
"""Diagnostics are left out while the earlier ones have taken more than this share of the run."""


class Snapshots(Callback):
    """Decides after each update what is due, and does it before the next, once validation is over.

    Saves and previews wait while the loss is raised, so what is on disk predates any blow-up.

    Attributes:
        checkpoints: Whether the run keeps a checkpoint. Without one, it still exports `model/`.
        schedules_validation: False if the user has given Lightning a schedule for it.
        state: The latest checkpoint that was saved or restored.
        exported: The model that the run ended with, once it has ended.
    """

    def __init__(
        self,
        run: Run,
        data: DataModule,
        clock: Clock,
        checkpoints: bool,
        schedules_validation: bool,
    ) -> None:
        self.run, self.data, self.clock = run, data, clock
        self.checkpoints, self.schedules_validation = checkpoints, schedules_validation
        self.watch, self.dashboards = Watch(data.ema_check_size), Dashboards(run)
        self.listener, self.stop_signal = Listener(), 0
        self.save_due = self.preview_due = self.is_saving = self.is_finished = False
        self.state: Checkpoint | None = None
        self.exported: Any = None

    def on_load_checkpoint(self, trainer: Trainer, module: Any, state: Checkpoint) -> None:
        self.state = state

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.updates = trainer.global_step
        differs = trainer.strategy.broadcast(self.updates) != self.updates
        if trainer.strategy.reduce_boolean_decision(differs, all=False):
            raise RevgenError(f"The machines see different files in {self.run.folder}. Share it.")
        self.ticks = self._ticks(*self._synchronise(trainer, module)[:2])
        self.validation_gap = self._validation_gap(trainer)
        self.start, self.diagnostics_seconds = time.monotonic(), 0.0
        self.listener.listen()
        if trainer.received_sigterm:  # It came before the listener took over from Lightning's.
            raise SystemExit(128 + signal.SIGTERM)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        validate = False
        if trainer.global_step > self.updates:  # Otherwise gradients are still being accumulated.
            self.updates = trainer.global_step
            progress, seconds, self.stop_signal = self._synchronise(trainer, module)
            ticks = self._ticks(progress, seconds)
            if self.stop_signal:  # There is no later chance, so only a wild loss prevents a save.
                self.save_due = self.watch.is_calm(WILD)
            if ticks != self.ticks and not module.skipped and self.watch.is_calm(RAISED):
                self.save_due, self.preview_due = True, ticks[1:] != self.ticks[1:]
                self.ticks = ticks
            trainer.should_stop |= progress >= 1  # Lightning then validates the final weights.
            # The first save is validated, so that a blow-up has best weights to fall back on.
            first = self.save_due and "val/loss" not in trainer.callback_metrics
            is_regular = self.updates % self.validation_gap == 0
            validate = (first and not self.stop_signal) or self.preview_due or is_regular
        if self.schedules_validation:  # Under Lightning's timed schedule, ranks could disagree.
            trainer.val_check_batch = 1 if validate else sys.maxsize

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if self.save_due and self.watch.wild_ema_loss(module):
            self.save_due = self.preview_due = False
        if self.save_due:
            self._save(trainer, module)
        if self.stop_signal:
            if not self.save_due:
                print("The loss has blown up, so the latest updates are not saved.")
            raise SystemExit(128 + self.stop_signal)
        if self.preview_due:
            self._preview(trainer, module)
        self.save_due = self.preview_due = False

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if module.skipped >= trainer.global_step > 0:
            raise Diverged(trainer.global_step)
        if trainer.global_step > 0:
            self.watch.check_end(module)
            self.is_finished = True
            self._save(trainer, module)
            self._preview(trainer, module)
        trainer.strategy.barrier()

    def on_save_checkpoint(self, trainer: Trainer, module: Any, state: Checkpoint) -> None:
        state.update(format_version=checkpoint.FORMAT_VERSION, model=module.model.describe())
        if not self.is_saving:  # The checkpoint is that of a user's callback.
            return
        finished = self.run.settings.limits() if self.is_finished else None
        state.update(finished=finished, seconds=self.clock.time_elapsed(), loss=self.watch.mean())
        if self.is_finished or self.stop_signal:
            weights = chosen_weights(state)
            final = self.data.finalised(module.with_weights(weights), self.is_finished)
            state["model"], self.exported = final.describe(), final
            for name, weight in final.state_dict().items():
                weights[name].copy_(weight)  # This also changes the EMA, if that was chosen.
        self.state = state

    def on_exception(self, trainer: Trainer, module: Any, error: BaseException) -> None:
        """After a blow-up, put weights that are known to be good in the checkpoint and `model/`.

        The saved weights may have been unstable before any training loss showed it. So their EMA
        is validated, and either it or the best EMA replaces both the raw and the EMA weights.
        """
        if not (isinstance(error, Diverged) and trainer.is_global_zero):
            return
        if (state := checkpoint.read(self.run.folder)) is None or state["finished"]:
            return
        if state["best"] and trainer.val_dataloaders:
            state["best"]["latest"] = float(module.validate(last_weights(state)))
        for name, weight in chosen_weights(state).items():
            state["state_dict"] |= {f"model.{name}": weight, f"average.{name}": weight}
        del state["alias"]
        checkpoint.write(self.run.folder, state)
        checkpoint.export(self.run.folder, state)

    def _validation_gap(self, trainer: Trainer) -> int:
        """The updates between validations. A small batch costs nearly as much as a large one."""
        if not (loader := trainer.val_dataloaders):
            return sys.maxsize
        size = len(examples_of(next(iter(loader)))) * trainer.world_size
        update = self.run.batch_size * trainer.accumulate_grad_batches
        least = LEAST_BATCH_COST.get(trainer.strategy.root_device.type, 1)
        cost = sum(trainer.num_val_batches) * max(size / update, least)
        return TRAINED_PER_VALIDATED * max(1, round(cost))

    def _synchronise(self, trainer: Trainer, module: Any) -> tuple[float, float, int]:
        """The progress and the seconds by the first rank's clock, and any rank's stop signal."""
        values = [module.progress, self.clock.time_elapsed()] if trainer.is_global_zero else [0, 0]
        values.append(self.listener.number)
        if trainer.world_size > 1:
            shared = torch.tensor(values, dtype=torch.float64, device=module.device)
            values = trainer.strategy.reduce(shared, reduce_op="max").tolist()
        return values[0], values[1], int(values[2])

    def _ticks(self, progress: float, seconds: float) -> tuple[float, ...]:
        """Three counters. The first changes when a save is due, the others when a preview is."""
        settings = self.run.settings
        return (
            seconds // (60 * settings.save_minutes),
            int(progress * settings.previews),
            settings.previews and seconds // LONGEST_PREVIEW_GAP_SECONDS,
        )

    def _save(self, trainer: Trainer, module: Any) -> None:
        if not all(weight.isfinite().all() for weight in module.parameters()):
            raise Diverged(trainer.global_step)
        self.is_saving = True
        try:
            trainer.save_checkpoint(checkpoint.path_of(self.run.folder), weights_only=False)
        finally:
            self.is_saving = False
        if trainer.is_global_zero and self.state:
            checkpoint.export(self.run.folder, self.state)
            self.dashboards.flush()

    def _preview(self, trainer: Trainer, module: Any) -> None:
        if not (trainer.is_global_zero and self.run.settings.previews):
            return
        step, private = self.updates - 1, self.data.has_private_pictures  # Loggers count from 0.
        model = self.exported if self.is_finished else module.average
        picture = self.data.preview(model)
        write_png(self.run.folder / "previews" / f"{self.updates:07d}.png", picture)
        self.dashboards.log_picture("samples", picture, step, private)

        now = time.monotonic()
        if self.is_finished or self.diagnostics_seconds <= DIAGNOSTICS_SHARE * (now - self.start):
            numbers, pictures, histograms = self.data.diagnostics(model)
            for key, picture in pictures.items():
                self.dashboards.log_picture(key, picture, step, private)
            for key, density in histograms.items():
                self.dashboards.log_histogram(key, density, step)
            if numbers:
                self.dashboards.log_metrics(numbers, step)
            self.diagnostics_seconds += time.monotonic() - now
