"""What the real libraries wrote, read back."""

import csv
import errno
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.compat.tensorflow_stub.io.gfile import GFile
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.hparams_plugin import HParamsPlugin
from werkzeug.test import Client

import revgen
from revgen.cli import main
from revgen.settings import LoggerSettings
from revgen.training.folder import without_paths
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


def test_both_dashboards_get_the_same_right_things(monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setattr("revgen.training.callbacks.THROUGHPUT_SECONDS", 0)
    logger = {"kind": "wandb", "artifact": True}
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

    bits = model.bits_per_dim(few_of(revgen.ImageDataModule(IMAGES).images.val)[:]).mean()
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
    assert any(record.HasField("artifact") for record in records)


def test_the_pictures_of_pairs_show_real_images_and_so_are_not_uploaded():
    pytest.importorskip("wandb")
    revgen.train(IMAGES, given=IMAGES, widths=[4], max_steps=1, logger="wandb", out="run")
    sent = {(i.nested_key or [i.key])[0] for r in wandb_records("run") for i in r.history.item}
    assert "val/bits_per_dim" in sent
    assert not sent & {"samples", "samples/chain"}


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

    assert (trained.last_step_scales != 1).any()
    assert spread_of_v(trained) == pytest.approx(0.5, abs=0.015)


def test_a_stopped_run_does_too():
    stopped_run(2, max_steps=4, previews=0)
    model = revgen.load("run")
    again = model.calibrated(few_of(revgen.ImageDataModule(runs.IMAGES).images.train, 2)[:])
    assert model.last_step_scales.equal(again.last_step_scales)
    assert (model.last_step_scales != 1).any()


def hparams(folder):
    """The rows of the HPARAMS tab, as TensorBoard's own server makes them."""
    events = EventMultiplexer().AddRunsFromDirectory(folder).Reload()
    context = TBContext(data_provider=MultiplexerDataProvider(events, folder))
    server = Client(HParamsPlugin(context).get_plugin_apps()["/session_groups"])
    request = {"sliceSize": 9, "allowedStatuses": ["STATUS_UNKNOWN"]}
    return json.loads(server.post(data=json.dumps(request)).data)["sessionGroups"]


def test_the_hparams_tab_compares_runs_by_their_final_held_out_loss():
    for job, rate in enumerate([0.002, 0.004]):
        runs.train(max_steps=1, previews=0, lr=rate, out=f"sweep/{job}")
    revgen.train(runs.IMAGES, resume="sweep/1", max_steps=2)
    rows = hparams("sweep")
    found = [(row["hparams"]["optimizer.lr"], row["hparams"]["trainer.max_steps"]) for row in rows]
    assert found == [(0.002, 1), (0.004, 2)]
    for job, row in enumerate(rows):
        (metric,) = row["metricValues"]
        assert metric["value"] == pytest.approx(runs.column(f"sweep/{job}", "val/loss")[job])


def test_a_full_disk_under_tensorboard_is_reported_without_a_traceback(monkeypatch, caplog):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    printed = []
    monkeypatch.setattr(threading, "excepthook", printed.append)
    fill = runs.before_step(1, lambda *_: monkeypatch.setattr(GFile, "write", fail))
    runs.train(max_steps=3, previews=0, log_every_n_steps=1, callbacks=[fill])
    assert caplog.text.count("No space left") == 1
    assert not printed


@pytest.mark.parametrize(("first", "said"), [(200, "Upload it later"), (503, "recorded offline")])
def test_a_wandb_server_that_answers_503_does_not_hold_the_run(first, said, monkeypatch, capsys):
    class Server(BaseHTTPRequestHandler):
        status = first

        def do_POST(self):
            query = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            project = {"name": "revgen", "entity": {"name": "me"}}
            bucket = {"bucket": {"id": "1", "name": "1", "project": project}}
            answer = {"data": {"viewer": {"entity": "me"}, "model": {}, "upsertBucket": bucket}}
            # wandb would ask who the user is for 15 seconds.
            self.send_response(200 if b"viewer" in query else self.status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    pytest.importorskip("wandb")
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setattr("revgen.training.wandb_run.FINISH_SECONDS", 0.2)
        if first == 503:
            monkeypatch.setattr("revgen.training.wandb_run.START_SECONDS", 0.2)
        outage = runs.before_step(0, lambda *_: setattr(Server, "status", 503))
        runs.train(max_steps=1, previews=0, logger="wandb", callbacks=[outage])
        server.shutdown()
    assert re.search(f"{said}.*wandb sync", capsys.readouterr().out)
    revgen.train(runs.IMAGES, resume="run")  # The lock is free.


def test_dashboards_get_no_paths_and_a_stop_is_no_failure(capfd):
    pytest.importorskip("wandb")
    np.save("images.npy", IMAGES)
    options = {"default_root_dir": Path("root").absolute(), "logger": "wandb"}
    stopped_run(2, data="images.npy", max_steps=4, previews=0, **options)
    records = list(wandb_records("run"))
    (sent,) = (str(record.run.config) for record in records if record.HasField("run"))
    assert "images.npy" in sent
    assert str(Path.cwd()) not in sent
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [0]
    assert "Traceback" not in capfd.readouterr().err

    revgen.train(resume="run", logger="tensorboard")
    assert len(list(Path("run/wandb").glob("offline-run-*"))) == 1
    assert config("run")["logger"] == vars(LoggerSettings("tensorboard"))
    shown = b"".join(runs.contents("run/tensorboard").values())
    assert b"images.npy" in shown
    assert bytes(Path.cwd()) not in shown


def test_paths_are_shortened_at_any_depth():
    settings = {"a": [{"b": "/home/me/x", "c": "~me/y"}, "C:\\Users\\me\\z"], "d": "team/name"}
    assert without_paths(settings) == {"a": [{"b": "x", "c": "y"}, "z"], "d": "team/name"}


def test_tags_stay_text():
    pytest.importorskip("wandb")
    tags = ["logger=wandb", "logger.tags=[1e3, 007,été]"]
    main(["train", "experiment=smoke", "data.size=2", "previews=0", *tags, "out=run"])
    assert config("run")["logger"]["tags"] == ["1e3", "007", "été"]
    assert not any(record.HasField("artifact") for record in wandb_records("run"))
