"""The docs' Python runs, with training cut short, and the tests that they name exist."""

import functools
import json
import re
from pathlib import Path

import pytest

import revgen
from tests.models import random_model

ROOT = Path(__file__).parents[1]


def code_of(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    return ["".join(c["source"]) for c in json.loads(text)["cells"] if c["cell_type"] == "code"]


@pytest.mark.parametrize(
    "name",
    [
        "docs/architecture.md",
        "docs/systems.md",
        "docs/sampling.md",
        "docs/codes.md",
        "docs/training.md",
        "notebooks/idea.ipynb",
    ],
)
def test_the_python_runs(name, monkeypatch):
    learn = functools.partial(revgen.learn_reversal, max_steps=3)
    monkeypatch.setattr(
        revgen, "learn_reversal", lambda systems, initial, **_: learn(systems, initial)
    )
    monkeypatch.setenv("MPLBACKEND", "agg")
    random_model((1, 4, 4)).save("runs/photos")
    blocks = code_of(ROOT / name)
    assert blocks
    exec("\n".join(blocks), {})


def test_the_papers_map_names_real_tests():
    tests = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    named = re.findall(r"`(test_\w+)`", (ROOT / "docs/paper.md").read_text(encoding="utf-8"))
    assert len(named) > 20
    assert not [name for name in named if f"def {name}(" not in tests]
