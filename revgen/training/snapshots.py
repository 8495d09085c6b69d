"""When a run validates, previews, saves and stops: between updates, and on all ranks at once."""

import copy
import signal
import sys
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from revgen.errors import RevgenError
from revgen.evaluation.display import write_png
from revgen.images.model import ImageModel
from revgen.training import checkpoint
from revgen.training.batches import examples_of
from revgen.training.best import chosen_weights, last_weights
from revgen.training.callbacks import Clock
from revgen.training.datamodule import ImageDataModule
from revgen.training.divergence import RAISED, WILD, Diverged, Watch
from revgen.training.folder import Run
from revgen.training.loggers import flush, log_picture
from revgen.training.monitor import Monitor, few_of
from revgen.training.settings import limits
from revgen.training.signals import Listener

PREVIEWS = 5
SAVE_MINUTES = 1
LONGEST_PREVIEW_GAP_SECONDS = 600
TRAINED_PER_VALIDATED = 50
"""This ratio of examples keeps validation near 2% of a run, and makes it frequent on few images."""


class Snapshots(Callback):
    """Decides after each update what is due, and does it before the next, once validation is over.

    Saves and previews wait while the loss is raised, so what is on disk is from before a blow-up.

    Attributes:
        state: The latest checkpoint that was taken or restored.
    """

    def __init__(
        self, run: Run, clock: Clock, watch: Watch, checkpoints: bool, validates: bool
    ) -> None:
        self.run, self.clock, self.watch = run, clock, watch
        self.checkpoints, self.validates = checkpoints, validates
        self.state: checkpoint.Checkpoint | None = None
        self.stop, self.save_due, self.preview_due = 0, False, False
        self.monitor, self.listener = Monitor(), Listener()

    def on_save_checkpoint(self, trainer: Trainer, module: Any, state: dict[str, Any]) -> None:
        state["model"] = module.model.describe()

    def on_load_checkpoint(self, trainer: Trainer, module: Any, state: dict[str, Any]) -> None:
        self.state = state
        checkpoint.restore_counters(trainer, state)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.step = trainer.global_step
        if trainer.strategy.reduce_boolean_decision(
            trainer.strategy.broadcast(self.step) != self.step, all=False
        ):
            raise RevgenError(f"The machines see different files in {self.run.folder}. Share it.")
        self.marks = self._marks(*self._agree(trainer, module)[:2])
        self.gap = self._validation_gap(trainer)
        self.listener.listen()
        if trainer.received_sigterm:
            raise SystemExit(128 + signal.SIGTERM)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        validate = False
        if trainer.global_step > self.step:
            self.step = trainer.global_step
            progress, seconds, self.stop = self._agree(trainer, module)
            marks = self._marks(progress, seconds)
            if self.stop:  # There is no later chance, so only a wild loss prevents this save.
                self.save_due = self.watch.is_calm(WILD)
            if marks != self.marks and not module.skipped and self.watch.is_calm(RAISED):
                self.save_due, self.preview_due = True, marks[1:] != self.marks[1:]
                self.marks = marks
            trainer.should_stop |= progress >= 1  # Lightning then validates the final weights.
            # The first save is validated, so that a blow-up has weights to fall back on.
            first = self.save_due and not self.stop and "val/loss" not in trainer.callback_metrics
            validate = first or self.preview_due or self.step % self.gap == 0
        if self.validates:  # Lightning's timed validation would let each rank read its own clock.
            trainer.val_check_batch = 1 if validate else sys.maxsize

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if self.save_due and self.watch.wild_average(module):
            self.save_due = self.preview_due = False
        if self.save_due:
            self._save(trainer, module, finished=False)
        if self.stop:
            if not self.save_due:
                print("The loss has blown up, so the latest updates are not saved.")
            raise SystemExit(128 + self.stop)
        if self.preview_due:
            self._preview(trainer, module)
        self.save_due = self.preview_due = False

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if module.skipped >= trainer.global_step > 0:
            raise Diverged(trainer.global_step)
        if trainer.global_step > 0:
            self.watch.check_end(module)
            self._save(trainer, module, finished=True)
            self._preview(trainer, module, last=True)
        trainer.strategy.barrier()

    def on_exception(self, trainer: Trainer, module: Any, error: BaseException) -> None:
        """After a blow-up, put weights that are known to be good in the checkpoint and `model/`.

        The saved ones may have been on their way to it before any training loss showed that.
        """
        if not (isinstance(error, Diverged) and trainer.is_global_zero):
            return
        if (state := checkpoint.read(self.run.folder)) is None or state["finished"]:
            return
        if state["best"] and trainer.val_dataloaders:
            module.average.load_state_dict(last_weights(state))
            state["best"]["latest"] = float(module.average_loss(trainer.val_dataloaders))
        for name, weight in chosen_weights(state).items():
            state["state_dict"] |= {f"model.{name}": weight, f"average.{name}": weight}
        del state["alias"]
        checkpoint.write(self.run.folder, state | {"format_version": checkpoint.FORMAT_VERSION})
        checkpoint.export(self.run.folder, state)

    def _validation_gap(self, trainer: Trainer) -> int:
        """The updates between validations. On a GPU, even a small batch costs half an update."""
        if not (loader := trainer.val_dataloaders):
            return sys.maxsize
        size = len(examples_of(next(iter(loader)))) * trainer.world_size
        update = self.run.settings["data.batch_size"] * trainer.accumulate_grad_batches
        cost = sum(trainer.num_val_batches) * max(size / update, 1 / 2)
        return TRAINED_PER_VALIDATED * max(1, round(cost))

    def _agree(self, trainer: Trainer, module: Any) -> tuple[float, float, int]:
        """The progress and the time by the first rank's clock, and any rank's signal."""
        values = [module.progress, self.clock.time_elapsed()] if trainer.is_global_zero else [0, 0]
        values.append(self.listener.number)
        if trainer.world_size > 1:
            shared = torch.tensor(values, dtype=torch.float64, device=module.device)
            values = trainer.strategy.reduce(shared, reduce_op="max").tolist()
        return values[0], values[1], int(values[2])

    def _marks(self, progress: float, seconds: float) -> tuple[float, ...]:
        """Counts that each tick when something is due: a checkpoint, then two kinds of preview."""
        settings = self.run.settings
        return (
            seconds // (60 * settings["save_minutes"]),
            int(progress * settings["previews"]),
            settings["previews"] and seconds // LONGEST_PREVIEW_GAP_SECONDS,
        )

    def _save(self, trainer: Trainer, module: Any, finished: bool) -> None:
        if not all(weight.isfinite().all() for weight in module.parameters()):
            raise Diverged(trainer.global_step)
        self.state = checkpoint.take(
            trainer,
            finished=limits(self.run.settings) if finished else None,
            seconds=self.clock.time_elapsed(),
            loss=self.watch.mean(),
        )
        data = trainer.datamodule  # type: ignore[attr-defined]
        if (finished or self.stop) and isinstance(data, ImageDataModule):
            _calibrate(module.average, self.state, data)
        if trainer.is_global_zero:
            if self.checkpoints:
                checkpoint.write(self.run.folder, self.state)
            checkpoint.export(self.run.folder, self.state)
            flush(trainer)

    def _preview(self, trainer: Trainer, module: Any, last: bool = False) -> None:
        if trainer.is_global_zero and self.run.settings["previews"]:
            data = trainer.datamodule  # type: ignore[attr-defined]
            picture = data.preview(module.average)
            write_png(self.run.folder / "previews" / f"{self.step:07d}.png", picture)
            log_picture(
                trainer, "samples", picture, private=getattr(data, "given", None) is not None
            )
            if isinstance(data, ImageDataModule):
                self.monitor.report(trainer, data, module.average, last)


def _calibrate(average: ImageModel, state: checkpoint.Checkpoint, data: ImageDataModule) -> None:
    """Fit the temperature of the model that a run leaves behind. Training never reads it."""
    model = copy.deepcopy(average)
    model.load_state_dict(weights := chosen_weights(state))
    some = few_of(data.examples[0], 2)
    fitted = model.on_latents().calibrated(some[:], given=some.inputs()).temperature
    weights["temperature"].copy_(fitted)  # in the state, and in `average` if that is chosen
