"""Short fits under a user's own Trainer, replayed or eager."""

import itertools
import os

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from torch.utils.data import TensorDataset

import revgen
from tests.models import random_images, random_model
from tests.replay import graphs_on_the_cpu

DATA = TensorDataset(torch.tensor(random_images(100, (3, 4, 4))), torch.arange(100) % 2)
LOSS_INPUTS = revgen.ImageModel.loss_inputs


class History(Callback):
    """The loss of each batch, and after it the weights, their average and the optimiser's state."""

    def __init__(self):
        self.losses, self.states, self.replays = [], [], None

    def on_train_batch_end(self, trainer, module, outputs, *_):
        state = trainer.optimizers[0].state
        moments = [m for p in module.model.parameters() for m in state.get(p, {}).values()]
        self.losses.append(outputs["loss"])
        self.states.append(
            torch.cat([x.detach().flatten() for x in (*module.parameters(), *moments)])
        )
        if module.gradients is not None:
            self.replays = (
                module.gradients.compute.replays,
                sum(g.replays for g in module.optimizer.graphs.values()),
            )


def fit(replay, steps=24, data=None, compile_blocks=False, accelerator="cpu", **arguments):
    """A graph's first two calls are eager. The optimiser has a second one for the guide's turns."""
    model = random_model((3, 4, 4), [16], classes=["0", "1"], dropout=0.1)
    module = revgen.ReversalModule(
        model, weight_decay=0.1, replay=replay, compile_blocks=compile_blocks
    )
    quiet = {f"enable_{key}": False for key in ("checkpointing", "progress_bar", "model_summary")}
    Trainer(
        **{"limit_val_batches": 0, "devices": 1} | quiet | arguments,
        accelerator=accelerator,
        max_steps=steps,
        logger=False,
        callbacks=[history := History()],
    ).fit(module, data or revgen.ImageDataModule(DATA, batch_size=8))
    return history


def poison_batch(monkeypatch, *numbers):
    """Put a NaN in the noise of these batches, counted from 1. The guide's are smaller."""
    count, sizes = itertools.count(1), []

    def loss_inputs(*arguments):
        pixels, condition, noise = LOSS_INPUTS(*arguments)
        sizes.append(len(pixels))
        if sizes[-1] == sizes[0] and next(count) in numbers:
            noise.normal[0, 0] = torch.nan
        return pixels, condition, noise

    monkeypatch.setattr(revgen.ImageModel, "loss_inputs", loss_inputs)


def assert_same(a, b):
    for name in "losses", "states":
        found, expected = getattr(a, name), getattr(b, name)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=name == "losses")


def compare_as_rank(rank, port):
    """One of two processes, in the environment that a launcher gives it."""
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank))
    histories = []
    for replay in True, False:
        with graphs_on_the_cpu(), pytest.MonkeyPatch.context() as patch:
            poison_batch(patch, *[15] * (rank == 1))  # Both ranks must skip that update.
            histories.append(fit(replay, 12, devices=2, strategy="ddp", accumulate_grad_batches=2))
    assert histories[0].replays == (22, 8)
    assert histories[0].states[15].equal(histories[0].states[13])
    assert_same(*histories)
    torch.save(histories[0].states[-1], f"rank{rank}.pt")
