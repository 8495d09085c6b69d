"""The checks, the help and Hydra's config all follow from the dataclasses."""

import dataclasses
import re
from typing import Literal, get_args

import numpy as np
import pytest
import yaml

import revgen
from revgen import RevgenError, schema, settings
from revgen.cli import COMMANDS, SHOWN_AS, main, paper
from revgen.images.loss import OBJECTIVES
from revgen.networks.sizes import SIZES


@dataclasses.dataclass
class Inner(schema.Settings):
    PREFIX = "inner."
    size: int | list[int] | None = schema.setting(None, "A side.", 1, 9)
    mode: Literal["a", "b"] = schema.setting("a", "A choice.")


@dataclasses.dataclass
class Outer(paper.Settings):
    file: schema.PathText = schema.setting(schema.REQUIRED, "What to read.")
    rate: float = schema.setting(0.5, "A share.", 0, 1)
    fast: bool = schema.setting(False, "A switch.")
    inner: Inner = dataclasses.field(default_factory=Inner)


@pytest.fixture
def received(monkeypatch):
    """`revgen paper` gets the settings above, and only records them."""
    monkeypatch.setattr(paper, "Settings", Outer)
    monkeypatch.setattr(paper, "run", (calls := []).append)
    return calls


def test_a_dataclass_is_all_that_a_command_needs(received, capsys):
    main(["paper", "file=007", "rate=1", "inner.size=[2,3]"])
    assert received == [Outer(file="007", rate=1, inner=Inner([2, 3], "a"))]
    main(["paper", "--help"])
    entries = re.findall(r"^  (\S+=\S+) +(.*)", capsys.readouterr().out, re.MULTILINE)
    assert entries[:5] == [
        ("file=PATH", "What to read."),
        ("rate=0.5", "A share."),
        ("fast=false", "A switch."),
        ("inner.size=N", "A side."),
        ("inner.mode=a", "A choice."),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("rate=1", "Add file=PATH. What to read."),
        ("file=x rate=2", "rate=2 is not possible. Give a number from 0 to 1."),
        ("file=x rate=null", "rate=None is not possible"),
        ("file=x rate=true", "rate=True is not possible"),
        ("file=x fast=2", "Choose from: True, False"),
        ("file=x inner.size=1.5", "inner.size=1.5 is not possible. Give a whole number"),
        ("file=x inner.size=[2,10]", "inner.size=10 is not possible"),
        ("file=x inner.size=[]", "inner.size=[] is not possible"),
        ("file=x inner.mode=c", "Choose from: a, b"),
        ("file=x size=1", "Did you mean inner.size?"),
        ("file=x +inner.sise=1", "Did you mean inner.size?"),
        ("file=x inner=null", "inner is a group"),
    ],
)
def test_a_value_must_have_its_fields_type_and_range(arguments, message, received):
    with pytest.raises(SystemExit, match=re.escape(message)):
        main(["paper", *arguments.split()])
    assert not received


def test_python_gets_the_same_checks_and_descriptions():
    assert Inner(np.int64(3)).size == 3
    with pytest.raises(RevgenError, match=r"optimizer\.lr=2 is not possible"):
        revgen.train(lr=2)
    assert re.search(r"\n  model_size=None +The size of the network", revgen.train.__doc__)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_help_names_every_key_of_its_config(command, capsys):
    main([command, "--cfg", "job"])
    config = yaml.safe_load(capsys.readouterr().out)
    main([command, "--help"])
    listed = re.findall(r"^  (\S+?)=", capsys.readouterr().out, re.MULTILINE)
    groups = [name for name, x in config.items() if isinstance(x, dict) and name != "trainer"]
    keys = {*config, *(f"{name}.{key}" for name in groups for key in config[name])} - {*groups}
    assert sorted(listed) == sorted(SHOWN_AS.get(key, key) for key in keys)


def test_the_settings_agree_with_the_models_that_they_configure():
    fields = schema.fields_of(settings.ModelSettings)
    assert get_args(get_args(fields["model.size"].type)[0]) == tuple(SIZES)
    assert get_args(fields["model.objective"].type) == tuple(OBJECTIVES)
