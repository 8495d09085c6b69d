"""The commands and the Python of the docs and notebooks run, with training cut short."""

import functools
import inspect
import json
import re
import shlex
from pathlib import Path

import pytest
from PIL import Image

import revgen
from revgen.cli import COMMANDS, main
from tests.models import random_images, random_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TESTED_ELSEWHERE = r"revgen paper|trainer\.devices|revgen train -m"


def blocks_of(path, language):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
    return ["".join(c["source"]) for c in json.loads(text)["cells"] if c["cell_type"] == "code"]


def commands_of(path):
    lines = "".join(blocks_of(path, "sh")).splitlines()
    return [x for x in lines if x.startswith("revgen ") and not re.search(TESTED_ELSEWHERE, x)]


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


@pytest.fixture
def _photos():
    """The files that the docs take a reader to have."""
    pictures = [Image.fromarray(x.transpose(1, 2, 0)) for x in random_images(24, (3, 4, 4))]
    for folder in Path("photos"), *(Path.home() / name for name in ("photos", "shoes", "holiday")):
        for i, picture in enumerate(pictures):
            (place := folder / ("cat", "dog")[i % 2]).mkdir(parents=True, exist_ok=True)
            picture.save(place / f"{i}.png")
    pictures[0].save("cat.jpg")
    pictures[1].save("dog.jpg")
    pictures[2].convert("1").save("scratches.png")


@pytest.mark.usefixtures("_photos")
@each([p for p in (*PAGES, *sorted(ROOT.glob("notebooks/*.ipynb"))) if blocks_of(p, "python")])
def test_the_python_runs(path, monkeypatch):
    def briefly(function, *arguments, minutes=None, **options):
        if minutes and arguments[0] == "demo":
            options["size"] = 4
        if minutes or options["max_steps"] > 100:
            options["max_steps"] = 3
        return function(*arguments, **options)

    for name in "train", "learn_reversal":
        monkeypatch.setattr(revgen, name, functools.partial(briefly, getattr(revgen, name)))
    monkeypatch.setenv("MPLBACKEND", "agg")
    random_model((1, 4, 4)).save("runs/photos")
    exec("\n".join(blocks_of(path, "python")), {})


@pytest.mark.usefixtures("_photos")
@each([path for path in PAGES if commands_of(path)])
def test_the_commands_run(path, monkeypatch):
    """Each update takes an hour on Lightning's clock, so that time limits end a run at once."""
    pytest.importorskip("hydra")
    updates, step = [], revgen.ReversalModule.optimizer_step
    clock = type("Clock", (), {"monotonic": lambda: 3600.0 * len(updates)})
    monkeypatch.setattr("lightning.pytorch.callbacks.timer.time", clock)
    monkeypatch.setattr(
        revgen.ReversalModule, "optimizer_step", lambda *a: (step(*a), updates.append(1))
    )
    if not any("out=runs/photos" in line for line in commands_of(path)):
        main(["train", "data.path=~/photos", "previews=0", "out=runs/photos"])
    for line in commands_of(path):
        line = re.sub(r"cuda:\d", "cpu", line).replace("n=50000", "n=50").removesuffix("&")
        line = line.replace("data.crop=32", "data.crop=4")
        before = set(Path().rglob("*"))
        main(shlex.split(line, comments=True)[1:])
        assert set(Path().rglob("*")) > before or "resume=" in line, line


@each(PAGES)
def test_links_lead_somewhere(path):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", path.read_text("utf-8"))
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert not [name for name in revgen.__all__ if not re.search(f"`{name}[`(]", reference)]
    assert not [name for name in COMMANDS if f"`revgen {name}`" not in reference]
    for name in re.findall(r"`model\.(\w+)\(", reference):
        assert inspect.getdoc(getattr(revgen.ImageModel, name))


def test_the_papers_map_names_real_tests():
    tests = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    named = re.findall(r"`(test_\w+)`", (ROOT / "docs/paper.md").read_text(encoding="utf-8"))
    assert len(named) > 20
    assert not [name for name in named if f"def {name}(" not in tests]
