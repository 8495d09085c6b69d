from pathlib import Path

import pytest
import yaml

from revgen.storage.runs import public_name, read_config


def test_an_edited_config_is_read_as_it_was_meant():
    saved = {"data": {"path": "/x"}, "logger": {"name": "1e3", "tags": ["08"], "group": None}}
    edits = "seed: 010\noptimizer: {lr: 1e-3}\ntrainer:\n  max_time: 1:00:00:00\n"
    Path("config.yaml").write_text(yaml.safe_dump(saved) + edits)
    assert read_config(Path()) == saved | {
        "seed": 10,
        "model": {},
        "optimizer": {"lr": 0.001},
        "trainer": {"max_time": "1:00:00:00"},
    }


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("runs/shoes", "runs/shoes"),
        ("~/alice/photos", "photos"),
        ("../alice/photos", "photos"),
        ("~/shoes/model", "shoes/model"),
    ],
)
def test_a_public_name_leaves_out_the_folders_above(given, name):
    (Path.home() / "shoes").mkdir()
    (Path.home() / "shoes/run.json").touch()
    assert public_name(given) == name
