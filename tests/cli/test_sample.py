"""Labels, and ranges of images that share a folder."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import revgen
from revgen.cli import main, ranges, sample, shared
from revgen.core.devices import reuse_freed_memory
from revgen.images.sampling import Sampling
from tests.models import random_model

pytest.importorskip("hydra")
CLASSES = ["../x", "007", "7", "=1+1", "null", "été, 2024"]


def pixels(folder):
    return np.stack([Image.open(path) for path in sorted(Path(folder, "images").iterdir())]).astype(
        int
    )


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("label", CLASSES)
def test_any_class_name_is_chosen_as_typed(label):
    model = random_model((1, 4, 4), classes=CLASSES)
    model.save("model")
    main(["sample", "model=model", "n=4", f"label={label}", "out=drawn"])
    assert np.array_equal(pixels("drawn"), model.sample(4, label=label)[:, 0])
    assert json.loads(Path("drawn/samples.json").read_text())["label"] == label


def test_shards_fill_one_folder_at_the_same_time(saved_model):
    options = {"model": shared.SavedModel(path="saved"), "n": 50, "first": 5, "out": "drawn"}
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(sample.run, [sample.Settings(**options, shard=f"{i}/3") for i in range(3)]))
    main(["sample", "model=saved", "n=5", "out=drawn"])
    assert np.abs(pixels("drawn") - revgen.load("saved").sample(55)[:, 0].numpy()).max() <= 1
    ranges = json.loads(Path("drawn/samples.json").read_text())["ranges"]
    assert sorted((part["first"], part["n"]) for part in ranges) == [
        (0, 5),
        (5, 16),
        (21, 17),
        (38, 17),
    ]


def test_an_interrupted_range_is_finished_by_the_same_command(saved_model, monkeypatch):
    command = ["sample", "model=saved", "n=4", "out=drawn"]
    with monkeypatch.context() as patch:
        patch.setattr("revgen.evaluation.display.grid", lambda *_: open("/no/such/file"))  # noqa: PTH123, SIM115
        with pytest.raises(SystemExit):
            main(command)
    Path("drawn/images/000003.png").unlink()
    main(command)
    assert np.array_equal(pixels("drawn"), revgen.load("saved").sample(4)[:, 0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("n=8", "already has images 0 to 3"),
        ("first=4 seed=1", "differ in seed"),
        ("first=4 steps=2", "differ in steps"),
        ("first=4 model=other", "differ in weights"),
        ("first=4 shard=2/2", "Give I/N"),
    ],
)
def test_what_does_not_belong_in_a_folder_is_refused(change, message, saved_model):
    random_model((1, 6, 6), widths=[8]).save("other")
    main(["sample", "model=saved", "n=4", "out=drawn"])
    before = contents("drawn")
    with pytest.raises(SystemExit, match=message):
        main(["sample", "model=saved", "out=drawn", *change.split()])
    assert contents("drawn") == before


def test_a_range_is_taken_for_as_long_as_its_command_lives():
    def draw(first, stop):
        return ranges.adding(Path("drawn"), range(first, stop), {"seed": 0}, {})

    with draw(0, 4):
        Path("drawn/.4-8.drawing").touch()  # as a killed command leaves it
        with pytest.raises(revgen.RevgenError, match="is drawing images 0 to 3"), draw(3, 5):
            pass
        with draw(4, 8):
            pass
    assert json.loads(Path("drawn/samples.json").read_text())["n"] == 8
    assert not list(Path("drawn").glob("*.drawing"))


def test_too_little_memory_gets_a_cure_that_works_in_the_same_folder(saved_model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Sampling, "render", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
        with pytest.raises(SystemExit, match=r"not enough memory\. Lower batch_size or n or steps"):
            main(["sample", "model=saved", "n=1", "out=drawn"])
    main(["sample", f"model={saved_model}", "n=1", "steps=02", "out=drawn"])
    record = json.loads(Path("drawn/samples.json").read_text())
    assert (record["steps"], record["ranges"][0]["model"]) == (2, "saved")


def test_only_a_command_tunes_the_allocator(saved_model):
    reuse_freed_memory.cache_clear()
    revgen.load("saved", "cpu").sample(1)
    assert reuse_freed_memory.cache_info().misses == 0
    main(["sample", "model=saved", "n=1", "device=cpu"])
    assert reuse_freed_memory.cache_info().misses == 1


def test_training_on_samples_reads_only_the_images(saved_model):
    main(["sample", "model=saved", "n=3", "strip=true", "out=drawn"])
    assert revgen.read_images("drawn").images.shape == (3, 1, 6, 6)
