import logging
import os
import random
import signal
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import revgen
from revgen import RevgenError
from revgen.evaluation.previews import preview
from revgen.images.sampling import Defaults
from revgen.settings import TrainSettings
from revgen.systems.examples import EXAMPLES
from revgen.training.folder import plan
from tests.data.folders import noise, save
from tests.models import random_images, random_model
from tests.training.runs import (
    IMAGES,
    before_step,
    column,
    config,
    held_out_loss,
    minute_a_step,
    same,
    train,
)


def test_the_held_out_loss_falls_and_is_taken_at_the_end(trained_run):
    losses = column(trained_run, "val/loss")
    assert losses.keys() >= {59, 119, 179, 239, 299}
    assert losses[299] < 0.9 * losses[59]


def test_the_last_preview_shows_the_model_with_its_tuned_guidance(monkeypatch):
    def tune(model, *_, **__):
        model.defaults = Defaults(3, 0.5)

    monkeypatch.setattr("revgen.training.finishing.tune", tune)
    model = train(random_images(100, (1, 8, 8)), max_steps=3, previews=1, lr=0.1)
    shown = np.asarray(Image.open("run/previews/0000003.png"))
    examples = revgen.ImageDataModule(IMAGES).images.train
    assert (shown == np.asarray(preview(model, examples))).all()
    model.defaults = Defaults()
    assert (shown != np.asarray(preview(model, examples))).any()


def test_fine_tuning_says_when_it_drops_transparency(caplog):
    for i in range(12):
        save(f"{i}.png", noise(i, (4, 4, 4)))
    random_model((3, 4, 4)).save("saved")
    options = {"init": "saved", "widths": None, "max_steps": 1, "previews": 0}
    assert train("pics", **options, channels=4, out="kept").values.alpha
    assert "put on white" not in caplog.text
    train("pics", **options)
    assert "set data.channels=4" in caplog.text


@pytest.mark.parametrize("paired", [False, True])
def test_crops_of_one_picture_train_a_model(paired):
    picture = random_images(1, (3, 20, 24))
    model = train(picture, crop=4, max_steps=1, given=picture[:, :1] if paired else None)
    assert model.shape == (3, 4, 4)


def test_a_run_writes_its_dashboards_previews_and_checkpoint(trained_run, trained):
    events = EventAccumulator(str(trained_run / "tensorboard")).Reload()
    logged = {event.step: event.value for event in events.Scalars("train/loss")}
    assert logged == pytest.approx(column(trained_run, "train/loss"))
    assert len(events.Images("samples")) > 1
    assert len(list(trained_run.glob("previews/*.png"))) == 5
    assert config(trained_run)["data"]["size"] == 12
    checkpoint = torch.load(trained_run / "checkpoints/last.ckpt", "cpu", weights_only=True)
    assert checkpoint["global_step"] == 300
    for name, weight in trained.state_dict().items():
        assert torch.equal(checkpoint["state_dict"][f"average.{name}"], weight)


def test_a_seed_fixes_the_weights_whatever_the_validation():
    first = train(max_steps=6, out="a").state_dict()
    again = train(max_steps=6, out="b", val_check_interval=4, previews=2).state_dict()
    other = train(max_steps=6, out="c", seed=1).state_dict()
    assert all(torch.equal(first[name], again[name]) for name in first)
    assert not torch.equal(
        first["network.tail.blocks.0.first.weight"], other["network.tail.blocks.0.first.weight"]
    )


def test_the_held_out_loss_follows_from_the_weights_and_the_images_alone():
    model = random_model((1, 2, 2))
    first, *others = (
        held_out_loss(model, revgen.ImageDataModule(IMAGES, batch_size=size, seed=seed), **trainer)
        for size, seed, trainer in [
            (8, 0, {}),
            (16, 1, {"accumulate_grad_batches": 2}),
            (None, 0, {"precision": "bf16-mixed"}),
            (1, 0, {"precision": "64-true"}),
        ]
    )
    assert others == pytest.approx([first] * 3, rel=1e-5)


def test_validation_is_spaced_by_the_images_that_were_trained_on(monkeypatch):
    """128 are validated here, and an update trains on 64."""
    monkeypatch.setattr("revgen.training.snapshots.TRAINED_PER_VALIDATED", 2)
    train(max_steps=9, batch_size=32, accumulate_grad_batches=2, previews=0)
    assert list(column("run", "val/loss")) == [3, 7, 8]


def test_a_call_leaves_the_process_as_it_was(monkeypatch):
    def state():
        return {
            "environment": dict(os.environ),
            "signals": [signal.getsignal(number) for number in signal.valid_signals()],
            "random": (
                random.getstate(),
                str(np.random.get_state()),
                torch.get_rng_state().tolist(),
            ),
            "warnings": list(warnings.filters),
            "logging": [(log.level, [*log.handlers]) for log in map(logging.getLogger, names)],
            "threads": set(threading.enumerate()),
            "hooks": (sys.exit, sys.excepthook, threading.excepthook),
            "torch": (torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark),
        }

    def during(*_):
        seen.append((os.environ["WANDB_ERROR_REPORTING"], torch.rand(1), random.random()))

    pytest.importorskip("wandb")
    monkeypatch.delenv("WANDB_ERROR_REPORTING")
    names, seen = ["", "revgen", "lightning.pytorch", "lightning.fabric"], []
    before = state()
    train(max_steps=1, logger="wandb", deterministic=True, callbacks=[before_step(0, during)])
    assert state() == before
    assert seen[0][0] == "false"


def test_max_steps_counts_updates():
    batches = []
    count = LambdaCallback(on_train_batch_end=lambda *_: batches.append(1))
    train(max_steps=4, accumulate_grad_batches=3, callbacks=[count])
    assert len(batches) == 12
    assert max(column("run", "val/loss")) == 3


@pytest.mark.parametrize(
    ("arguments", "steps"),
    [({}, 3), ({"max_steps": 9}, 9), ({"minutes": 2, "max_steps": 9}, 2)],
    ids=str,
)
def test_max_steps_lifts_only_the_default_time_limit(arguments, steps, monkeypatch):
    train(callbacks=[minute_a_step(monkeypatch)], **arguments)
    assert max(column("run", "val/loss")) == steps - 1


@pytest.mark.parametrize(
    ("fast", "asked", "precision"),
    [(False, None, "32-true"), (True, None, "32-true"), (True, "bf16-mixed", "bf16-mixed")],
)
def test_choices_are_made_once_but_bfloat16_is_not_emulated_unasked(
    fast, asked, precision, monkeypatch
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: fast)
    train(max_steps=1, precision=asked, batch_size=None)
    assert config("run")["trainer"]["precision"] == ("bf16-mixed" if fast else "32-true")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: not fast)
    monkeypatch.setattr("revgen.training.datamodule.BATCH", {"cpu": (5, 2**16)})
    revgen.train(IMAGES, resume="run", max_steps=2)
    assert config("run")["trainer"]["precision"] == precision
    assert config("run")["data"].items() >= {"batch_size": 64, "size": 2}.items()


def test_one_image_trains_for_a_time_into_a_new_folder_each_time(capsys):
    for _ in range(2):
        assert train(IMAGES[:1], minutes=0.01, out=None).shape == (1, 2, 2)
    assert len(list(Path("runs").iterdir())) == 2
    assert " left" in capsys.readouterr().err


def test_fine_tuning_starts_from_the_model_and_takes_its_shape_and_the_new_classes():
    names = ("007", "=1+1", "été, 2024")
    for name, images in zip(names, random_images(6, (9, 9, 3)).reshape(3, 2, 9, 9, 3), strict=True):
        Path("new", name).mkdir(parents=True)
        for i, pixels in enumerate(images):
            Image.fromarray(pixels).save(f"new/{name}/{i}.png")
    (old := random_model((1, 6, 6), classes=("cat", "=1+1"))).save("old")
    new = revgen.train("new", init="old", max_steps=1, lr=1e-8, accelerator="cpu", out="run")
    assert (new.shape, new.describe()["network"]["widths"], new.classes) == (
        (1, 6, 6),
        [8, 12],
        names,
    )
    torch.testing.assert_close([*new.parameters()], [*old.with_classes(names).parameters()])
    assert revgen.train("new", labels=False, max_steps=1).classes == ()


def test_the_best_model_is_exported_once_the_held_out_loss_has_clearly_worsened(
    monkeypatch, capsys
):
    def loss(module, *_):
        return torch.tensor(0.1 * abs(module.global_step - 6))

    monkeypatch.setattr(revgen.ReversalModule, "held_out_loss", loss)
    model = train(max_steps=10, val_check_interval=2)
    losses = column("run", "val/loss")
    assert f"best one, of step {min(losses, key=losses.get) + 1}" in capsys.readouterr().out
    assert same(model, "run")
    assert same("run", "run/checkpoints/best")
    assert not same("run", "run/checkpoints/last")


def test_a_slight_rise_of_the_held_out_loss_leaves_the_last_model(monkeypatch):
    def loss(module, *_):
        return torch.tensor(1 + 0.001 * module.global_step)

    monkeypatch.setattr(revgen.ReversalModule, "held_out_loss", loss)
    train(max_steps=10)
    assert same("run", "run/checkpoints/last")
    assert not same("run", "run/checkpoints/best")


def test_an_epoch_shows_each_image_once_and_mirrors_about_half():
    data = revgen.ImageDataModule(random_images(400, (1, 2, 3)), batch_size=1, flip=True)
    images = data.images.train
    shown = [batch.numpy().tobytes() for batch in data.train_dataloader()]
    plain, mirrored = (
        {x.tobytes() for x in part} & {*shown} for part in (images, np.flip(images, -1))
    )
    assert len(plain) + len(mirrored) == len(shown) == len(images)
    assert 0.4 < len(mirrored) / len(shown) < 0.6  # four standard errors


def test_a_name_that_is_also_a_folder_is_refused():
    Path("mnist").mkdir()
    with pytest.raises(RevgenError, match="both"):
        revgen.train("mnist")


def test_init_becomes_an_absolute_path_only_if_it_is_a_path(monkeypatch):
    random_model((1, 2, 2)).save("shipped/tiny")
    monkeypatch.setattr("revgen.storage.built_in.FOLDER", Path("shipped").absolute())
    train(init="tiny", widths=None, max_steps=1, previews=0)
    assert config("run")["init"] == "tiny"
    for init, kept in ("hf://a/b", "hf://a/b"), ("mine", str(Path("mine").absolute())):
        assert plan(TrainSettings(init=init), ["init"]).settings.init == kept


def test_a_system_refuses_the_settings_of_images():
    with pytest.raises(RevgenError, match=r"model\.dropout is for images"):
        revgen.learn_reversal(*EXAMPLES["moons"](), dropout=0.1, max_steps=1)


def test_a_mistyped_argument_is_refused():
    with pytest.raises(RevgenError, match="Did you mean minutes"):
        revgen.train("demo", minuts=1)


def test_a_run_ends_by_saying_that_its_samples_are_copies_with_or_without_held_out_images(
    monkeypatch, caplog
):
    few = random_images(8, (1, 8, 8), seed=2)
    revgen.train(few, widths=[4], max_steps=1, previews=0)
    assert "copies" not in caplog.text
    assert not len(revgen.ImageDataModule(few).images.val)
    monkeypatch.setattr(revgen.ImageModel, "sample", lambda *_, **__: torch.tensor(few ^ 3))
    revgen.train(few, widths=[4], max_steps=1, previews=0)
    assert "copies its training images, in 100% of samples" in caplog.text


def test_a_resumed_run_keeps_its_split_whatever_the_rule_would_now_say(monkeypatch):
    revgen.train(IMAGES, widths=[4], max_steps=1, previews=0, out="run")
    before = np.load("run/trained_on.npy")
    monkeypatch.setattr("revgen.data.splitting.HELD_OUT_BELOW", np.uint64(2**63))
    revgen.train(IMAGES, resume="run", max_steps=2)
    assert np.array_equal(np.load("run/trained_on.npy"), before)
