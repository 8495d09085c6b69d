"""What the real libraries wrote, read back."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import revgen
from revgen.cli import main
from revgen.training.monitor import few_of
from tests.training import runs
from tests.training.runs import config, stopped_run

IMAGES = (
    np.array([60, 120, 200])[:, None, None]
    + np.random.default_rng(0).integers(-20, 20, (300, 3, 4, 4))
).astype("uint8")


def wandb_records(folder):
    """The log is in LevelDB's format: blocks of 32 KiB, holding whole or partial records."""
    from wandb.proto.wandb_internal_pb2 import Record

    (log,) = Path(folder, "wandb").glob("offline-run-*/*.wandb")
    data, at, part = log.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 2**15) in range(1, 7):
            at += left
            continue
        end = at + 7 + int.from_bytes(data[at + 4 : at + 6], "little")
        part += data[at + 7 : end]
        if data[at + 6] in (1, 4):
            yield Record.FromString(part)
            part = b""
        at = end


@pytest.mark.parametrize("artifact", [False, True])
def test_both_dashboards_get_the_same_right_things(artifact, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setattr("revgen.training.callbacks.THROUGHPUT_SECONDS", 0)
    logger = {"kind": "wandb"} | ({"artifact": True} if artifact else {})
    model = revgen.train(IMAGES, widths=[8], max_steps=10, previews=1, logger=logger, out="run")
    board = EventAccumulator("run/tensorboard").Reload()
    tags, records = board.Tags(), list(wandb_records("run"))
    remote = {(i.nested_key or [i.key])[0]: i.value_json for r in records for i in r.history.item}

    assert set(tags["images"]) == {"samples", "samples/chain"}
    assert len(tags["histograms"]) == 5
    assert {"train/lr", "train/examples_per_second", "val/calibration_error"} < {*tags["scalars"]}
    assert {*tags["scalars"], *tags["images"], *tags["histograms"]} <= remote.keys()
    last = {tag: board.Scalars(tag)[-1].value for tag in tags["scalars"]}
    assert last == pytest.approx({tag: json.loads(remote[tag]) for tag in last}, rel=1e-5)
    assert b"max_steps: 10" in board.Tensors("config/text_summary")[0].tensor_proto.string_val[0]

    bits = model.bits_per_dim(few_of(revgen.ImageDataModule(IMAGES).images.val)).mean()
    bits = float(bits)
    assert last["val/bits_per_dim"] == pytest.approx(bits, rel=1e-4)
    assert sum(v for tag, v in last.items() if "by_noise_level" in tag) == pytest.approx(
        bits, abs=0.02
    )
    assert last["val_channels/mean_B_data"] == pytest.approx(IMAGES[:, 2].mean(), abs=0.5)
    assert last["val_channels/spread_R_samples"] == pytest.approx(
        model.sample(64)[:, 0].numpy().std(), abs=0.05
    )
    assert np.mean(board.Histograms("val_v/step_1")[-1].histogram_value.bucket) == pytest.approx(1)
    assert any(record.HasField("artifact") for record in records) == artifact


def test_a_logger_that_fails_does_not_end_training(monkeypatch, caplog):
    def fail(*_, **__):
        raise OSError("gone")

    for name in "add_scalar", "add_image", "add_text", "add_histogram_raw":
        monkeypatch.setattr(f"torch.utils.tensorboard.SummaryWriter.{name}", fail)
    revgen.train(IMAGES, widths=[8], max_steps=20, previews=1, out="run")
    assert caplog.text.count("training goes on") == 1
    rows = list(csv.DictReader(Path("run/metrics.csv").read_text().splitlines()))
    assert rows[-1]["step"] == "19"
    assert rows[-1]["val/bits_per_dim"]


def test_a_finished_run_exports_a_calibrated_model(trained):
    def spread_of_v(model):
        images = revgen.ImageDataModule("demo", size=12).images.val[np.arange(300)]
        return float((model.trace(images).z[:, -1] / 2**0.5).erf().abs().mean())

    assert (trained.temperature != 1).any()
    assert spread_of_v(trained) == pytest.approx(0.5, abs=0.015)


def test_a_stopped_run_does_too():
    stopped_run(2, max_steps=4, previews=0)
    model = revgen.load("run")
    again = model.calibrated(few_of(revgen.ImageDataModule(runs.IMAGES).images.train, 2))
    assert model.temperature.equal(again.temperature)
    assert (model.temperature != 1).any()


def test_wandb_gets_no_paths_and_a_stop_is_no_failure(capfd):
    pytest.importorskip("wandb")
    np.save("images.npy", IMAGES)
    stopped_run(2, data="images.npy", max_steps=4, previews=0, logger="wandb")
    records = list(wandb_records("run"))
    (sent,) = (str(record.run.config) for record in records if record.HasField("run"))
    assert "images.npy" in sent
    assert str(Path.cwd()) not in sent
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [0]
    assert "Traceback" not in capfd.readouterr().err

    revgen.train(resume="run", logger="tensorboard")
    assert len(list(Path("run/wandb").glob("offline-run-*"))) == 1
    assert config("run")["logger"] == {"kind": "tensorboard"}


def test_tags_stay_text():
    pytest.importorskip("wandb")
    tags = ["logger=wandb", "logger.tags=[1e3, 007,été]"]
    main(["train", "experiment=smoke", "data.size=2", "previews=0", *tags, "out=run"])
    assert config("run")["logger"]["tags"] == ["1e3", "007", "été"]
