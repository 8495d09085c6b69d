import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from revgen import read_images
from revgen.cli import main
from tests.data.folders import noise, save

CLASSES = ["007", "=1+1", "été, 2024"]


def test_the_report_counts_images_classes_and_skipped_files(capsys):
    for name in CLASSES:
        save(f"train/{name}/1.png", folder="my pics, (1)")
    save("val/007/1.png", folder="my pics, (1)")
    save("cut.png", b"", folder="my pics, (1)")
    main(["data", "data.path=my pics, (1)", "data.size=[4,5]", "data.cache=2024", "out=look"])
    assert json.loads(Path("look/revgen_data.json").read_text(encoding="utf-8")) == {
        "shape": [3, 4, 5],
        "dtype": "uint8",
        "alpha": False,
        "train": 3,
        "val": 1,
        "classes": {name: {"train": 1, "val": int(name == "007")} for name in CLASSES},
        "skipped": ["cut.png (an empty file)"],
    }
    printed = capsys.readouterr().out
    assert all(text in printed for text in (*CLASSES, "3 to train on", "Skipped 1 file: cut.png"))
    assert Path("2024").is_dir()


@pytest.mark.parametrize("flip", [False, True])
def test_the_grid_shows_the_pixels_that_are_trained_on(flip):
    first, second = noise(0, (2, 56, 56, 3))
    save("a.png", first)
    save("b.png", second)
    main(["data", "data.path=pics", f"data.flip={flip}", "out=pics/look"])
    sheet = np.asarray(Image.open("pics/look/grid.png"))
    assert np.array_equal(sheet[1:57, 1:57], first)
    assert np.array_equal(sheet[1:57, 59:115], np.fliplr(second) if flip else second)
    assert read_images("pics").files == ["a.png", "b.png"]


@pytest.mark.parametrize(("labels", "expected"), [("true", "Classes: 10"), ("false", "none")])
def test_the_demo_is_the_default(labels, expected, capsys):
    main(["data", f"data.labels={labels}"])
    assert expected in capsys.readouterr().out
    assert len(list(Path("reports").glob("*/grid.png"))) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data.path=absent"], "no folder absent"),
        (["data=mnist", "data.path=pics"], "only one"),
        (["data.flip=maybe"], "data.flip='maybe'"),
        (["data.sise=8"], "Did you mean data.size"),
        (["out=pics"], "not empty"),
    ],
)
def test_a_mistake_ends_with_a_message_and_writes_nothing(arguments, message):
    save("a.png")
    with pytest.raises(SystemExit, match=message):
        main(["data", *arguments])
    assert [path.name for path in Path().rglob("*")] == ["pics", "a.png"]


@pytest.mark.parametrize(("minutes", "side"), [(1, 32), (300, 64)])
def test_the_default_size_of_large_images_follows_the_time(minutes, side, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    save("a.png", noise(0, (200, 200)))
    main(["data", "data.path=pics", f"minutes={minutes}", "out=look"])
    assert json.loads(Path("look/revgen_data.json").read_bytes())["shape"] == [1, side, side]
