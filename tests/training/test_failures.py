"""Numbers that are not finite, a full disk and too little memory."""

import errno
import os
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import revgen
from revgen import RevgenError
from revgen.storage import files
from revgen.training.metrics import MetricsFile
from tests.models import random_model
from tests.training.runs import IMAGES, before_step, checkpoint, contents, same, stopped_run, train


def poison(steps, value=torch.nan):
    def after_backward(trainer, module):
        if trainer.global_step in steps:
            next(module.model.parameters()).grad.fill_(value)

    return LambdaCallback(on_after_backward=after_backward)


def fill_disk(monkeypatch, writes_left=0):
    calls = []

    def fsync(_):
        calls.append(1)
        if len(calls) > writes_left:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_update_that_is_not_finite_changes_nothing(value, caplog):
    states = []

    def record(trainer, module, *_):
        moments = [m for state in trainer.optimizers[0].state.values() for m in state.values()]
        states.append(torch.cat([t.detach().flatten() for t in (*module.parameters(), *moments)]))

    train(
        max_steps=4,
        widths=[32],
        callbacks=[poison({2}, value), LambdaCallback(on_train_batch_end=record)],
    )
    assert torch.equal(states[2], states[1])
    assert not torch.equal(states[3], states[2])
    assert states[3].isfinite().all()
    assert "Skipped step 3" in caplog.text


def test_several_in_a_row_stop_the_run_and_name_the_last_good_checkpoint():
    with pytest.raises(RevgenError, match=r"diverged at step 35.*last\.ckpt, of step 20.*lr=0.002"):
        train(max_steps=100, callbacks=[poison(range(25, 99))])
    assert all(weight.isfinite().all() for weight in checkpoint("run")["state_dict"].values())


def test_a_short_run_without_one_good_update_gives_no_model():
    with pytest.raises(RevgenError, match="diverged"):
        train(max_steps=3, previews=0, callbacks=[poison(range(3))])
    assert not Path("run/model").exists()


def test_weights_that_are_not_finite_are_never_saved():
    spoil = before_step(
        3, lambda _, module: module.model.network.tail_head.bias.data.fill_(torch.nan)
    )
    with pytest.raises(RevgenError, match=r"diverged at step 10.*of step 2"):
        train(max_steps=10, callbacks=[spoil])
    assert all(weight.isfinite().all() for weight in revgen.load("run").parameters())


def test_a_full_disk_leaves_the_last_files_whole_and_says_so(monkeypatch):
    stopped_run(2, max_steps=6)
    before = contents("run/checkpoints"), contents("run/model")
    with monkeypatch.context() as patch, pytest.raises(RevgenError, match=r"disk is full.*resume="):
        revgen.train(IMAGES, resume="run", callbacks=[before_step(2, lambda *_: fill_disk(patch))])
    assert (contents("run/checkpoints"), contents("run/model")) == before
    assert same(revgen.train(IMAGES, resume="run"), train(max_steps=6, out="whole"))


@pytest.mark.parametrize("writes", [0, 1])
def test_a_models_two_files_are_written_as_one(writes, saved_model, monkeypatch):
    before, other = contents(saved_model), random_model((3, 4, 4))
    for folder in saved_model, Path("new"):
        fill_disk(monkeypatch, writes)
        with pytest.raises(OSError, match="space"):
            files.write(folder, other.describe(), other.state_dict())
    assert contents(saved_model) == before
    assert list(Path().iterdir()) == [Path("saved")]


def test_metrics_after_the_checkpoint_and_a_line_cut_short_are_dropped():
    Path("metrics.csv").write_text("step,b\n8,0.5\n12,0.25\n1")
    MetricsFile(Path("metrics.csv"), 10).log_metrics({"a": 2.0}, 10)
    assert Path("metrics.csv").read_text() == "step,b,a\n8,0.5,\n10,,2.0\n"


def test_too_little_memory_names_the_keys_that_cure_it():
    greedy = before_step(1, lambda *_: torch.empty(2**60, dtype=torch.uint8))
    cure = r"Lower data\.batch_size.* batch_size=4, accumulate_grad_batches=2"
    with pytest.raises(RevgenError, match=cure):
        train(max_steps=3, callbacks=[greedy])
    revgen.train(IMAGES, resume="run", batch_size=4, accumulate_grad_batches=2)
    assert checkpoint("run")["global_step"] == 3


def test_accumulation_averages_the_gradients_of_different_batches():
    parts, totals = [], []

    def watch(trainer, module):
        module.model.network.tail_head.bias.register_hook(lambda grad: parts.append(grad.clone()))

    def total(trainer, module, optimizer):
        totals.append(module.model.network.tail_head.bias.grad.clone())

    callback = LambdaCallback(on_train_start=watch, on_before_optimizer_step=total)
    train(max_steps=3, accumulate_grad_batches=2, callbacks=[callback])
    torch.testing.assert_close(totals[2], parts[4] + parts[5])
    assert not torch.equal(parts[4], parts[5])
