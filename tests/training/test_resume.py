"""A run that stops goes on as if it had not."""

import errno
import json
import random
import shlex
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import revgen
from revgen import RevgenError
from revgen.systems.examples import EXAMPLES
from tests.training.runs import (
    IMAGES,
    TINY,
    before_step,
    checkpoint,
    column,
    config,
    contents,
    minute_a_step,
    quick_processes,
    same,
    stop_after,
    stopped_run,
    train,
)

SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]
KILLED = TINY | {"max_steps": 80, "widths": [32], "flip": True, "log_every_n_steps": 1}


def test_kills_at_random_moments_change_no_bit():
    """Every update is saved, so that many kills land in the middle of a write."""
    context, moments = quick_processes(), random.Random(0)

    def start(**options):
        process = context.Process(target=revgen.train, args=[IMAGES], kwargs=KILLED | options)
        process.start()
        return process

    def rows():
        return Path("run/metrics.csv").read_text().count("\n") if Path("run/model").exists() else 0

    whole = start(out="whole", previews=0, val_check_interval=7)
    for kill in range(7):
        process, before = start(save_minutes=1e-6, previews=9), rows()
        while kill % 5 and rows() < before + 2 and process.is_alive():  # Some die while starting.
            time.sleep(0.005)
        time.sleep(moments.uniform(0, 0.1 if kill % 5 else 0.3))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        if Path("run/model").exists():
            revgen.load("run")
    assert checkpoint("run")["global_step"] >= 5
    for process in start(out=None, resume="run", save_minutes=10), whole:
        process.join()
        assert process.exitcode == 0

    torch.testing.assert_close(
        *(checkpoint(f)["state_dict"] for f in ("run", "whole")), atol=0, rtol=0
    )
    assert column("run", "train/loss") == column("whole", "train/loss")
    assert not list(Path("run").rglob("*.partial"))


@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
def test_a_signal_saves_and_fails_and_says_how_to_resume(number, capsys, request):
    before = signal.signal(number, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(number, before))
    with pytest.raises(SystemExit) as stopped:
        train(max_steps=1000, callbacks=[stop_after(3, number)])
    assert stopped.value.code == 128 + number
    assert "resume='run'" in capsys.readouterr().out
    assert signal.getsignal(number) == signal.default_int_handler
    assert checkpoint("run")["global_step"] == 3
    assert revgen.load("run").sample(1).shape == (1, 1, 2, 2)


@pytest.mark.parametrize(
    "options",
    [{"max_steps": 20}, {"max_epochs": 2, "accumulate_grad_batches": 3}],
    ids=["steps", "epochs"],
)
def test_a_moved_run_resumes_with_its_weights_and_dashboards(options):
    def date_back(second):
        """TensorBoard orders its files by names that hold whole seconds."""
        newest = max(Path("moved/tensorboard").glob("events.*"))
        newest.rename(newest.with_name(f"events.out.tfevents.{second:010d}"))

    whole = train(out="whole", log_every_n_steps=1, **options)
    stopped_run(4, log_every_n_steps=1, **options)
    Path("run").rename("moved")
    date_back(1)
    with pytest.raises(SystemExit):
        revgen.train(IMAGES, resume="moved", callbacks=[stop_after(11)])
    date_back(2)
    assert same(revgen.train(IMAGES, resume="moved"), whole)
    for name in ("train/loss", "train/lr", "val/loss"):
        assert column("moved", name) == column("whole", name)
        events = EventAccumulator("moved/tensorboard").Reload().Scalars(name)
        assert [event.step for event in events] == list(column("whole", name))


@pytest.mark.parametrize(
    ("options", "validated"),
    [
        ({"val_check_interval": 4}, [3, 7, 9]),
        ({"val_check_interval": 4, "accumulate_grad_batches": 2}, [1, 3, 5, 7, 9]),
        ({"check_val_every_n_epoch": 1}, [9]),
    ],
    ids=str,
)
def test_a_resume_keeps_lightnings_schedules_of_logs_and_validation(options, validated):
    stopped_run(4, max_steps=10, previews=0, log_every_n_steps=3, **options)
    revgen.train(IMAGES, resume="run")
    assert list(column("run", "val/loss")) == validated
    assert {2, 5, 8} <= column("run", "train/loss").keys() <= {2, 5, 8, 9}


def test_a_run_resumes_into_epochs_that_are_shorter_than_its_position():
    stopped_run(30, max_steps=50, batch_size=1, previews=0, log_every_n_steps=1)
    revgen.train(IMAGES, resume="run", batch_size=16)
    assert list(column("run", "train/loss")) == list(range(50))


def test_a_loaders_state_continues_its_batches():
    first, second = (
        revgen.ImageDataModule(IMAGES, batch_size=4, flip=True).train_dataloader() for _ in range(2)
    )
    expected = [*first, *first]
    assert not torch.equal(expected[0], expected[len(first)])
    first.load_state_dict({"position": 0})
    batches = iter(first)
    next(batches), next(batches), next(batches)
    second.load_state_dict(first.state_dict())
    assert torch.cat(list(second)).equal(torch.cat(expected[3 : 3 + len(second)]))


def test_a_users_checkpoint_callback_saves_apart_and_their_trainer_resumes_it():
    save = ModelCheckpoint(filename="{step}", every_n_train_steps=2, save_last=True, save_top_k=-1)
    train(max_steps=4, previews=0, callbacks=[save])
    assert checkpoint("run")["finished"]
    data = revgen.ImageDataModule(IMAGES, batch_size=8)
    module = revgen.ReversalModule(data.new_model(widths=[8]))
    trainer = Trainer(max_steps=4, accelerator="cpu", barebones=True)
    trainer.fit(module, data, ckpt_path="run/tensorboard/checkpoints/step=2.ckpt")
    for name, weight in module.model.named_parameters():
        assert weight.equal(checkpoint("run")["state_dict"][f"model.{name}"])


@pytest.mark.parametrize("change", [{"seed": 0}, {"flip": False}, {"components": 2}], ids=str)
def test_an_argument_is_heard_on_resuming_even_if_it_is_the_default(change):
    stopped_run(1, max_steps=2, seed=1, flip=True, components=1)
    with pytest.raises(RevgenError, match="which resume cannot change"):
        revgen.train(IMAGES, resume="run", **change)


def test_a_learned_reversal_resumes_and_notices_other_systems():
    options = {"max_steps": 6, "batch_size": 16, "previews": 0}
    revgen.learn_reversal(*EXAMPLES["moons"](), out="whole", **options)
    with pytest.raises(SystemExit):
        revgen.learn_reversal(*EXAMPLES["moons"](), out="run", callbacks=[stop_after(3)], **options)
    with pytest.raises(RevgenError, match="data are not those"):
        revgen.learn_reversal(*EXAMPLES["section8"](), resume="run")
    revgen.learn_reversal(*EXAMPLES["moons"](), resume="run")
    assert same("run", "whole")


def test_time_counts_over_resumes_and_downtime_does_not(monkeypatch):
    whole = train(minutes=7, out="whole", callbacks=[tick := minute_a_step(monkeypatch)])
    stopped_run(3, minutes=7, callbacks=[tick])
    for _ in range(100):
        tick.on_before_optimizer_step()
    assert same(revgen.train(IMAGES, resume="run", callbacks=[tick]), whole)
    assert checkpoint("run")["seconds"] == 7 * 60


def test_checkpoints_follow_the_timer(monkeypatch):
    found = set()

    def look(*_):
        found.add(Path("run/checkpoints").exists() and checkpoint("run")["global_step"])

    callbacks = [minute_a_step(monkeypatch), LambdaCallback(on_train_batch_end=look)]
    train(minutes=10, save_minutes=3, previews=0, callbacks=callbacks)
    assert found == {False, 3, 6, 9}


def test_the_same_call_continues_an_unfinished_run_and_no_other_call_does(capsys):
    stopped_run(2, max_steps=4)
    before = contents("run")
    with pytest.raises(RevgenError, match="another seed"):
        train(max_steps=4, seed=1, callbacks=[stop_after(9)])
    assert contents("run") == before
    train(max_steps=4, callbacks=[stop_after(9)])
    assert "Resuming at step 2" in capsys.readouterr().out
    with pytest.raises(RevgenError, match="a finished run"):
        train(max_steps=4, callbacks=[stop_after(9)])


def test_a_finished_run_is_left_alone_or_extended_and_keeps_its_model():
    first = train(max_steps=4)
    before = contents("run")
    assert same(revgen.train(IMAGES, resume="run"), first)
    for limit in {"max_steps": 3}, {"minutes": 0.001}:
        with pytest.raises(RevgenError, match="has had 4 steps"):
            revgen.train(IMAGES, resume="run", **limit)
    assert contents("run") == before
    assert not same(revgen.train(IMAGES, resume="run", max_steps=8), first)
    assert same("run/model_step4", first)
    assert checkpoint("run")["global_step"] == 8


def test_a_kill_after_the_last_checkpoint_still_gives_the_model():
    model = train(max_steps=2)
    shutil.rmtree("run/model")
    record = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(record | {"finished": False}))
    train(max_steps=2)
    assert same("run", model)


def test_data_may_move_but_not_change(monkeypatch):
    np.save("images.npy", IMAGES)
    stopped_run(1, data="images.npy", max_steps=3)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    np.save("moved.npy", IMAGES)
    np.save("../images.npy", IMAGES[1:])
    with pytest.raises(RevgenError, match=r"data are not those .* init="):
        revgen.train(resume="../run")
    revgen.train("moved.npy", resume="../run")
    assert config("../run")["data"]["path"] == str(Path("moved.npy").absolute())


def test_what_defines_a_run_cannot_change():
    stopped_run(1, max_steps=3)
    for change in {"seed": 1}, {"widths": [4]}, {"size": 8}, {"flip": True}:
        with pytest.raises(RevgenError, match="resume cannot change"):
            revgen.train(IMAGES, resume="run", **change)
    with pytest.raises(RevgenError, match="stays in its folder"):
        revgen.train(IMAGES, resume="run", out="other")
    with pytest.raises(RevgenError, match="data from Python"):
        revgen.train(resume="run")


def test_the_best_loss_of_an_older_checkpoint_is_measured_again():
    train(max_steps=2, lr=1e-8, previews=0)
    state = checkpoint("run")
    loss, state["best"]["loss"] = state["best"]["loss"], -5.0
    torch.save(state, "run/checkpoints/last.ckpt")
    revgen.train(IMAGES, resume="run", max_steps=3, batch_size=3)
    assert checkpoint("run")["best"]["loss"] == pytest.approx(loss, rel=1e-4)


def test_resuming_a_finished_run_repairs_its_models():
    train(max_steps=1, previews=0)
    before = contents("run")
    for name in "model/model.safetensors", "model/model.json", "checkpoints/best/model.safetensors":
        Path("run", name).write_bytes(before[Path(name)][:99])
        revgen.train(IMAGES, resume="run")
        assert contents("run") == before


@pytest.mark.filterwarnings("ignore:flock")
@pytest.mark.parametrize("code", ["ENOSYS", "ENOLCK"])
def test_without_flock_a_lock_from_another_machine_names_its_cure(code, monkeypatch):
    def flock(*_):
        raise OSError(getattr(errno, code), "no locks")

    def hold(*_):
        left.update({p: p.read_bytes() for p in Path("a run").glob(".lock*") if p.stat().st_size})

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    left = {}
    stopped_run(1, max_steps=2, previews=0, out="a run", callbacks=[before_step(0, hold)])
    ((path, content),) = left.items()
    path.write_bytes(content.replace(socket.gethostname().encode(), b"elsewhere"))
    with pytest.raises(RevgenError, match="Another process") as refusal:
        revgen.train(IMAGES, resume="a run")
    subprocess.run(shlex.split(str(refusal.value).partition("Remove it: ")[2]), check=True)
    revgen.train(IMAGES, resume="a run")


def test_a_cure_survives_the_shell():
    def key_in_refusal(data):
        with pytest.raises(RevgenError) as refusal:
            revgen.train(data, resume=folder)
        return shlex.split(str(refusal.value).rpartition(" with ")[2])

    train(max_steps=1, previews=0, out=(folder := "my photos; $(echo hi)"))
    last = Path(folder, "checkpoints/last.ckpt")
    last.write_bytes(b"")
    assert key_in_refusal(IMAGES) == [f"init={folder}"]
    last.unlink()
    assert key_in_refusal(IMAGES) == [f"init={folder}"]
    shutil.rmtree(Path(folder, "model"))
    assert key_in_refusal(IMAGES[1:]) == [f"init={folder}"]


def test_a_run_in_progress_keeps_others_out():
    def intrude(*_):
        with pytest.raises(RevgenError, match="Another process"):
            revgen.train(IMAGES, resume="run")
        refused.append(True)

    refused = []
    train(max_steps=2, callbacks=[before_step(1, intrude)])
    assert refused


class Trap:
    def __reduce__(self):
        return Path.mkdir, (Path("ran"),)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("checkpoints/last.ckpt", lambda p: p.write_bytes(p.read_bytes()[:999]), "is damaged"),
        ("checkpoints/last.ckpt", lambda p: torch.save(Trap(), p), "is damaged"),
        ("checkpoints/last.ckpt", lambda p: torch.save({"format_version": 99}, p), "Upgrade"),
        ("checkpoints/last.ckpt", Path.unlink, "with init="),
        ("config.yaml", lambda p: p.write_text("!!python/object/apply:os.mkdir [ran]"), "damaged"),
        ("run.json", lambda p: p.write_text("[]"), "is damaged"),
    ],
)
def test_a_damaged_run_is_refused_and_runs_no_code(name, damage, message):
    stopped_run(1, max_steps=3, previews=0)
    damage(Path("run", name))
    with pytest.raises(RevgenError, match=message):
        revgen.train(IMAGES, resume="run")
    assert not Path("ran").exists()
