"""Blow-ups whose numbers stay finite."""

import math
import re
import shlex
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import revgen
from revgen import RevgenError
from revgen.cli import main
from revgen.training.divergence import Diverged, Watch
from tests.training.runs import checkpoint, column, held_out_loss, stopped_run, train


def watched(losses):
    """Whether each update could have been saved."""
    trainer = SimpleNamespace(global_step=0, callback_metrics={})
    trainer.strategy = SimpleNamespace(reduce=lambda x: x)
    watch, calm = Watch(), []
    watch.on_train_start(trainer, None)
    for loss in losses:
        trainer.global_step += 1
        watch.on_train_batch_end(trainer, None, {"loss": torch.tensor(loss)})
        calm.append(watch.is_calm())
    watch.check_end(SimpleNamespace(average=None))
    return calm


def with_losses(loss_at):
    """A callback that has the run see these training losses. The updates stay as they are."""

    def replace(trainer, module):
        def shifted(*arguments):
            true = type(module.model).loss(module.model, *arguments)
            return true - true.detach() + loss_at(trainer.global_step + 1)

        module.model.loss = shifted

    return LambdaCallback(on_train_start=replace)


def test_a_blow_up_fails_and_the_printed_command_recovers(capsys):
    pytest.importorskip("hydra")
    keys = "data.size=8 data.batch_size=8 model.widths=[8] optimizer.lr=0.5 trainer.max_steps=22"
    keys += " save_minutes=1e-6 previews=0 trainer=cpu"
    with pytest.raises(SystemExit, match="diverged at step 22: its loss rose from") as failure:
        main(["train", *keys.split(), "out=my photos; $(echo hi)"])
    folder, data = "my photos; $(echo hi)", revgen.ImageDataModule(size=8)
    untrained = held_out_loss(data.new_model(widths=[8]), data)
    assert held_out_loss(revgen.load(folder), data) < untrained + 1
    kept, exported = checkpoint(folder)["state_dict"], revgen.load(folder).state_dict()
    assert all(kept[f"model.{name}"].equal(weight) for name, weight in exported.items())
    main(shlex.split(str(failure.value).partition("lower rate: ")[2])[1:])
    assert column(folder, "val/loss")[21] < untrained + 0.1
    assert "memorising" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("losses", "message"),
    [
        (30 * [0.3] + 999 * [5.0], "step 120: its loss rose from 0.3 to 5"),
        (30 * [0.3] + 10 * [5.0], "step 40"),
        (30 * [0.3] + 4 * [1e9, 0.5, 7.0], "from 0.3 to 1e+09"),
        (30 * [0.3] + 2 * [1e9], "step 32"),
        ([0.3] + 20 * [1e9], "from 0.3 to 1e+09"),
        (30 * [0.3] + 2 * [math.nan], "not finite"),
    ],
    ids=["lasting", "at the end", "erratic", "at the very end", "from the start", "not finite"],
)
def test_a_loss_that_stays_high_is_a_blow_up(losses, message):
    with pytest.raises(Diverged, match=re.escape(message)):
        watched(losses)


def test_a_spike_only_delays_saves():
    calm = watched(30 * [0.3] + 80 * [1e9] + 9 * [0.3] + [1e9])
    assert calm == 30 * [True] + 82 * [False] + 7 * [True] + [False]


def test_the_noise_of_tiny_batches_is_no_blow_up():
    """As under the likelihood objective, where the step down to the image has a far lower loss."""
    random = np.random.default_rng(0)
    losses = np.where(random.random(3000) < 0.25, -2.2, 1.2) + 0.4 * random.normal(size=3000)
    assert np.mean(watched([-2.2, *losses])[10:]) > 0.8


def test_a_stop_in_a_blow_up_keeps_the_earlier_checkpoint(capsys):
    blow_up = with_losses(lambda step: 1e9 if step > 2 else 0.3)
    stopped_run(4, max_steps=9, previews=0, save_minutes=1e-6, callbacks=[blow_up])
    assert checkpoint("run")["global_step"] == 2
    assert "not saved" in capsys.readouterr().out


def test_without_a_checkpoint_the_cure_starts_from_the_model():
    blow_up = with_losses(lambda step: 1e9 if step > 2 else 0.3)
    with pytest.raises(RevgenError, match=r"with init=run optimizer\.lr=0\.002"):
        train(max_steps=4, enable_checkpointing=False, callbacks=[blow_up])


def test_an_average_that_blows_up_unseen_by_the_training_loss_is_never_saved():
    def spoil(trainer, module):
        for weight in module.average.parameters() if trainer.global_step > 2 else ():
            weight.data += 30

    with pytest.raises(RevgenError, match=r"diverged at step 5: .* of step 2\."):
        train(max_steps=5, callbacks=[LambdaCallback(on_validation_start=spoil)])


@pytest.mark.parametrize(("slope", "cause"), [(-0.05, "memorising"), (0.05, "lower optimizer.lr")])
def test_the_training_loss_tells_why_the_held_out_loss_rose(slope, cause, monkeypatch, capsys):
    def loss(module, *_):
        return torch.tensor(100.0**module.global_step if module.trainer.validating else 0.0)

    monkeypatch.setattr(revgen.ReversalModule, "held_out_loss", loss)
    losses = with_losses(lambda step: slope * step)
    train(max_steps=4, previews=0, val_check_interval=1, callbacks=[losses])
    assert cause in capsys.readouterr().out
