"""Several jobs under -m, and their table."""

import csv
from pathlib import Path

import numpy as np
import pytest
from hydra.core.plugins import Plugins

import revgen
from revgen.cli import main
from revgen.cli.sweep import Job, Sweep
from tests.models import random_images, random_model
from tests.training.runs import column


def table(folder):
    with Path(folder, "sweep.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_sweep_ends_with_a_table_and_gives_each_loss_to_the_sweeper(monkeypatch, capsys):
    Plugins.instance()  # The first call imports the launcher anew.
    from hydra._internal.core_plugins.basic_launcher import BasicLauncher

    jobs, launch = [], BasicLauncher.launch
    monkeypatch.setattr(
        BasicLauncher, "launch", lambda *a, **k: jobs.extend(launch(*a, **k)) or jobs
    )
    np.save("a,b.npy", random_images(60, (1, 2, 2)))
    keys = "experiment=smoke data.path=a,b.npy trainer.max_steps=1 previews=0 out=sweep"
    main(["train", "model=ladder,textbook", "-m", *keys.split()])

    losses, rows = [column(f"sweep/{i}", "val/loss")[0] for i in range(2)], table("sweep")
    assert [revgen.load(row["folder"]).spec.autoregressive for row in rows] == [True, False]
    assert [job.return_value for job in jobs] == pytest.approx(losses)
    assert list(rows[0]) == ["job", "model", "held-out loss", "folder", "note"]
    assert [row["model"] for row in rows] == ["ladder", "textbook"]
    assert [float(row["held-out loss"]) for row in rows] == pytest.approx(losses)
    assert [row["note"] for row in rows] == ["best" * (x == min(losses)) for x in losses]
    assert f"sweep/{np.argmin(losses)}  best" in capsys.readouterr().out
    assert {path.name for path in Path().iterdir()} == {"a,b.npy", "sweep"}
    assert {path.name for path in Path("sweep").iterdir()} == {"0", "1", "sweep.csv"}


def test_paths_are_parted_at_commas_outside_quotes_and_a_failed_job_stops_no_other():
    random_model((1, 4, 4)).save("=a,b")
    with pytest.raises(SystemExit, match=r"1 of 2 jobs failed\.\nThere is no model at été"):
        main(["sample", "-m", 'model=été,"=a,b"', "n=1"])
    (folder,) = Path("samples").iterdir()
    assert [(row["model"], row["note"]) for row in table(folder)] == [
        ("été", "failed"),
        ("'=a,b", ""),
    ]
    assert (folder / "1/grid.png").is_file()


def test_a_users_own_table_is_not_replaced():
    Path("sweep.csv").write_text("mine")
    with pytest.raises(SystemExit, match="overwrites nothing"):
        main(["data", "-m", "out=."])
    assert [path.read_text() for path in Path().iterdir()] == ["mine"]


def test_only_losses_on_the_same_data_are_compared():
    sweep = Sweep("train", "runs")
    sweep.place(".")
    for data, loss in ("a", 2.0), ("a", 1.0), ("b", 4.0), ("b", 3.0), ("c", -1.0):
        sweep.jobs.append(Job({"data.path": data}, [data], "", loss))
    sweep.report()
    assert [row["note"] for row in table(".")] == ["", "best", "", "best", ""]
    assert table(".")[-1]["held-out loss"] == "-1.0"
