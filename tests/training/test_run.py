import csv
import signal
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.callbacks import LambdaCallback, Timer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import revgen
from revgen import RevgenError
from revgen.training.trainer import make_trainer
from tests.models import random_images

IMAGES = random_images(100, (3, 4, 6))


def train(data=IMAGES, **options):
    return revgen.train(data, **{"widths": [8], "out": "run", "accelerator": "cpu", **options})


def column(folder, name):
    with Path(folder, "metrics.csv").open() as file:
        return {int(row["step"]): float(row[name]) for row in csv.DictReader(file) if row[name]}


def test_the_held_out_loss_falls_and_is_taken_at_the_end(trained_run):
    losses = column(trained_run, "val/loss")
    assert list(losses) == [59, 119, 179, 239, 299]
    assert losses[299] < 0.9 * losses[59]


def test_a_run_writes_its_dashboards_previews_and_checkpoint(trained_run, trained):
    events = EventAccumulator(str(trained_run / "tensorboard")).Reload()
    logged = {event.step: event.value for event in events.Scalars("train/loss")}
    assert logged == pytest.approx(column(trained_run, "train/loss"))
    assert len(events.Images("samples")) > 1
    assert len(list(trained_run.glob("previews/*.png"))) == 5
    assert yaml.safe_load((trained_run / "config.yaml").read_text())["data"]["size"] == 12
    checkpoint = torch.load(trained_run / "checkpoints/last.ckpt", "cpu", weights_only=True)
    assert checkpoint["global_step"] == 300
    for name, weight in trained.state_dict().items():
        assert torch.equal(checkpoint["state_dict"][f"average.{name}"], weight)


def test_a_seed_fixes_the_weights_whatever_the_validation():
    first = train(max_steps=6, out="a").state_dict()
    again = train(max_steps=6, out="b", val_check_interval=4).state_dict()
    other = train(max_steps=6, out="c", seed=1).state_dict()
    assert all(torch.equal(first[name], again[name]) for name in first)
    assert not torch.equal(first["ladder.tail.mix.weight"], other["ladder.tail.mix.weight"])


def test_max_steps_counts_updates():
    batches = []
    count = LambdaCallback(on_train_batch_end=lambda *_: batches.append(1))
    train(max_steps=4, accumulate_grad_batches=3, callbacks=[count])
    assert len(batches) == 12
    assert max(column("run", "val/loss")) == 3


@pytest.mark.parametrize(
    ("minutes", "arguments", "seconds"),
    [(None, {}, [180]), (None, {"max_steps": 9}, []), (2, {"max_steps": 9}, [120])],
)
def test_max_steps_lifts_only_the_default_time_limit(minutes, arguments, seconds):
    callbacks = make_trainer(Path("run"), minutes, arguments).callbacks
    assert [c.time_remaining() for c in callbacks if isinstance(c, Timer)] == seconds


@pytest.mark.parametrize(("fast", "precision"), [(True, "bf16-mixed"), (False, "32-true")])
def test_bfloat16_is_used_only_where_it_is_fast(fast, precision, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: fast)
    assert make_trainer(Path("run"), 1, {"accelerator": "cpu"}).precision == precision


def test_one_image_trains_for_a_time_into_a_new_folder_each_time(capsys):
    for _ in range(2):
        assert train(IMAGES[:1], minutes=0.01, out=None).shape == (3, 4, 6)
    assert len(list(Path("runs").iterdir())) == 2
    assert " left" in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_its_model_and_fails(number):
    handler = signal.getsignal(signal.SIGINT)
    stop = LambdaCallback(
        on_train_batch_start=lambda t, *_: t.global_step == 2 and signal.raise_signal(number)
    )
    with pytest.raises(SystemExit) as stopped:
        train(max_steps=1000, callbacks=[stop])
    assert stopped.value.code == 1
    assert signal.getsignal(signal.SIGINT) == handler
    assert revgen.load("run").sample(1).shape == (1, 3, 4, 6)


def test_a_diverged_run_stops_and_keeps_its_last_good_model():
    def poison(trainer, module, *_):
        if trainer.global_step == 3:
            module.model.ladder.tail_head.bias.data.fill_(torch.nan)

    with pytest.raises(RevgenError, match="diverged"):
        train(max_steps=10, callbacks=[LambdaCallback(on_train_batch_start=poison)])
    assert all(weight.isfinite().all() for weight in revgen.load("run").parameters())


def test_a_name_that_is_also_a_folder_is_refused():
    Path("mnist").mkdir()
    with pytest.raises(RevgenError, match="both"):
        revgen.train("mnist")


def test_a_mistyped_argument_is_refused():
    with pytest.raises(RevgenError, match="Did you mean minutes"):
        revgen.train("demo", minuts=1)
