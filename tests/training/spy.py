"""A callback for other processes: it delays the second rank, and records what each rank did."""

import signal
import time

import torch
from lightning.pytorch import Callback


class Spy(Callback):
    def __init__(self, stop_at=None):
        self.stop_at, self.batches, self.noise = stop_at, [], []

    def on_train_start(self, trainer, module):
        def loss(images, generator, labels):
            self.noise.append(generator.initial_seed())
            return type(module.model).loss(module.model, images, generator, labels)

        module.model.loss = loss
        if trainer.global_rank == 1:
            # Its clock says that time is up.
            trainer.callbacks[0].load_state_dict({"time_elapsed": {"train": 3600}})

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.batches.append(batch[0] if isinstance(batch, list | tuple) else batch)
        if trainer.global_rank == 1:
            time.sleep(0.02)
            if trainer.global_step == self.stop_at:
                signal.raise_signal(signal.SIGTERM)

    def on_train_end(self, trainer, module):
        record = {"weights": module.state_dict(), "batches": self.batches, "noise": self.noise}
        torch.save(record, f"rank{trainer.global_rank}.pt")
        trainer.strategy.barrier()
