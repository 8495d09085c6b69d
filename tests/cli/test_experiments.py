"""Experiment files, as people type and save them."""

from pathlib import Path

import pytest
import yaml

from revgen.cli import main


def compose(text, *keys, name="own.yaml", encoding="utf-8", flags=("--cfg", "job")):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment", name).write_bytes(text.encode(encoding))
    main(["train", "--config-dir", "mine", *keys, "experiment=own", *flags])


@pytest.mark.parametrize(
    ("header", "encoding"),
    [("", "utf-8"), ("---\n", "utf-16"), ("# @package _global_\r\n", "utf-8-sig")],
    ids=ascii,
)
def test_an_experiment_is_read_however_it_begins(header, encoding, capsys):
    text = f"{header}defaults: [gpu_64, override /data: mnist]\nminutes: 7\n"
    compose(text, "experiment=smoke", "data=cifar10", encoding=encoding)
    found = yaml.safe_load(capsys.readouterr().out)
    assert (found["minutes"], found["data"]["size"], found["data"]["name"]) == (7, 64, "cifar10")
    assert "max_steps" not in found["trainer"]


def test_values_are_read_as_they_were_meant(capsys):
    text = "data: {size: 016, path: 007}\nseed: 010\noptimizer.lr: 1e-3\n"
    compose(text, "model.widths=[08,016]", "previews=00", name="own.yml")
    found = yaml.safe_load(capsys.readouterr().out)
    assert (found["data"]["size"], found["data"]["path"], found["seed"]) == (16, "007", 10)
    assert (found["optimizer"]["lr"], found["model"]["widths"]) == (0.001, [8, 16])
    assert found["previews"] == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1 # données", "Save it as UTF-8"),
        ("trainer:\n  # max_steps: 1", "trainer is a group"),
        ("data:\n  path: [a]", "Put it in quotes"),
        ("minutes: 1:30", "minutes=90 or minutes=1.5"),
        ("# nothing", "holds no settings"),
        ("seed: 1\nseed: 2", "line 2: seed is set twice"),
    ],
)
def test_an_experiment_that_cannot_be_read_as_meant_names_the_cause(text, message):
    with pytest.raises(SystemExit, match=message):
        compose(text, "data.channels=2", encoding="cp1252", flags=())
