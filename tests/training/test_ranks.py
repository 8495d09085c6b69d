"""Two CPU processes, started by Lightning and by torchrun."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import revgen
from revgen.training import ranks
from tests.training.runs import checkpoint, column, config, held_out_loss, train

pytest.importorskip("hydra")
TRAIN = ["-m", "revgen", "train", "data.size=2", "model.widths=[32]", "trainer=cpu"]


def python(*arguments, **environment):
    environment |= os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def test_ranks_share_a_clock_and_a_folder_but_not_data_or_noise():
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    spy = "trainer.callbacks=[{_target_:spy.Spy}]"
    done = python(*torchrun, *TRAIN, spy, "minutes=0.02", SLURM_PROCID="1", SLURM_NTASKS="2")
    assert done.returncode == 0, done.stderr

    first, second = (torch.load(f"rank{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first["weights"], second["weights"], atol=0, rtol=0)
    assert len(first["batches"]) == len(second["batches"])
    assert not any(map(torch.equal, first["batches"], second["batches"]))
    assert len({*first["noise"], *second["noise"]}) == 2 * len(first["batches"])
    (folder,) = Path("runs").iterdir()
    assert checkpoint(folder)["seconds"] >= 1.2
    assert config(folder)["data"]["batch_size"] == 2 * len(first["batches"][0])
    assert len(list(folder.glob("tensorboard/events.*"))) == done.stdout.count("Results:") == 1
    alone = held_out_loss(revgen.load(folder / "checkpoints/last"), revgen.ImageDataModule(size=2))
    assert checkpoint(folder)["best"]["latest"] == pytest.approx(alone, rel=1e-5)


def test_a_signal_to_one_rank_stops_all_and_one_device_resumes():
    spy = "trainer.callbacks=[{_target_:spy.Spy,stop_at:2}]"
    done = python(*TRAIN, spy, "trainer.devices=2", "trainer.max_steps=5", "out=été, (1)")
    assert done.returncode == 143, done.stderr
    assert done.stdout.count("Resume:") == 1
    assert checkpoint("été, (1)")["global_step"] == 3
    revgen.train(resume="été, (1)", devices=1)
    assert list(column("été, (1)", "val/loss")) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_strategies_that_do_not_rerun_the_command_are_refused(strategy):
    with pytest.raises(revgen.RevgenError, match=r"trainer\.strategy=ddp"):
        train(max_steps=1, devices=2, strategy=strategy)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "environment",
    [
        {"RANK": "4", "LOCAL_RANK": "0", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"},
        {"SLURM_PROCID": "4", "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2"},
    ],
    ids=["torchrun", "srun"],
)
def test_a_launcher_sets_the_devices_and_the_machines(environment, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert ranks.launched() == {"devices": 4, "num_nodes": 2}
    assert not ranks.is_first()


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"SLURM_JOB_NAME": "bash", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"},
        {"SLURM_JOB_NAME": "interactive", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "1"},
    ],
    ids=["sbatch", "bash", "interactive"],
)
def test_the_shell_of_a_job_is_like_any_other(environment, monkeypatch):
    for name, value in (environment | {"SLURM_NTASKS": "4"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(rank_zero_only, "rank", int(environment.get("SLURM_PROCID", 0)))
    train(max_steps=1, previews=0)
    assert checkpoint("run")["global_step"] == 1
    assert EventAccumulator("run/tensorboard").Reload().Scalars("val/loss")
