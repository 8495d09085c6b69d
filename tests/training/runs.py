"""Tiny runs, and ways to disturb and to read them."""

import csv
import multiprocessing
import signal
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback

import revgen
from tests.models import random_images

IMAGES = random_images(100, (1, 2, 2))
SLOW_IMPORTS = ["revgen.training.run", "torch._dynamo", "torch.utils.tensorboard"]
TINY = {"widths": [8], "batch_size": 8, "accelerator": "cpu", "precision": "32-true", "out": "run"}


def quick_processes():
    """A context whose processes start with the slow imports done."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        pytest.skip("slow without a fork server")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(SLOW_IMPORTS)
    return context


def train(data=IMAGES, **options):
    return revgen.train(data, **TINY | options)


def before_step(step, action):
    """A callback that acts once `step` updates are done."""
    return LambdaCallback(
        on_train_batch_start=lambda t, module, *_: t.global_step == step and action(t, module)
    )


def stop_after(step, number=signal.SIGINT):
    return before_step(step - 1, lambda *_: signal.raise_signal(number))


def stopped_run(step, **options):
    with pytest.raises(SystemExit):
        train(callbacks=[stop_after(step), *options.pop("callbacks", ())], **options)


def minute_a_step(monkeypatch):
    """A callback under which Lightning's clock moves only with updates, a minute for each."""
    updates = []
    clock = type("Clock", (), {"monotonic": lambda: 60.0 * len(updates)})
    monkeypatch.setattr("lightning.pytorch.callbacks.timer.time", clock)
    return LambdaCallback(on_before_optimizer_step=lambda *_: updates.append(1))


def column(folder, name):
    with Path(folder, "metrics.csv").open() as file:
        rows = [(int(row["step"]), float(row[name])) for row in csv.DictReader(file) if row[name]]
    assert rows == sorted(dict(rows).items())
    return dict(rows)


def held_out_loss(model, data, **arguments):
    """The held-out loss of these weights, under a Trainer of the test's own."""
    options = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False} | arguments
    module = revgen.ReversalModule(model, seed=data.seed)
    return Trainer(**options).validate(module, data, verbose=False)[0]["val/loss"]


def config(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text(encoding="utf-8"))


def checkpoint(folder):
    return torch.load(Path(folder, "checkpoints/last.ckpt"), "cpu", weights_only=True)


def same(*models):
    """Whether two models, or those in two folders, are equal bit for bit."""
    a, b = (m if isinstance(m, torch.nn.Module) else revgen.load(m, "cpu") for m in models)
    return all(torch.equal(weight, b.state_dict()[name]) for name, weight in a.state_dict().items())


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder): path.read_bytes() for path in files}
