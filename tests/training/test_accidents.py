"""Ordinary accidents that must neither lose a run nor leak training images into its scores."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import revgen
from revgen.cli import main
from revgen.data import sources
from tests.models import random_images

pytest.importorskip("hydra")
TRAIN = ["train", "experiment=smoke", "previews=0"]


def fill(**counts):
    for seed, (folder, count) in enumerate(counts.items()):
        (path := Path("photos", *folder.split("_"))).mkdir(parents=True)
        for i, pixels in enumerate(random_images(count, (4, 4), seed)):
            Image.fromarray(pixels).save(path / f"{i}.png")


@pytest.fixture
def run():
    fill(train=30, val=5)
    main([*TRAIN, "data.path=photos", "out=run"])
    return Path("run")


def resume(*keys):
    main(["train", "resume=run", "trainer.max_steps=7", *keys])


def test_training_images_are_never_scored_as_held_out(run):
    for split in "held_out", "all":
        with pytest.raises(SystemExit, match="all trained on"):
            main(
                [
                    "evaluate",
                    "model=run",
                    "data.path=photos/train",
                    f"split={split}",
                    "features=none",
                ]
            )
    main([*TRAIN, "init=run", "data.path=photos/train", "out=tuned"])
    assert "val/loss" not in Path("tuned/metrics.csv").read_text()
    with pytest.raises(SystemExit, match="all trained on"):
        main(["evaluate", "model=tuned", "features=none"])


def test_a_renamed_file_and_a_spoiled_table_do_not_stop_a_resume(run):
    Path("photos/train/0.png").rename("photos/train/z.png")
    table = run / "metrics.csv"
    table.write_bytes(b"\xef\xbb\xbf" + table.read_bytes() + b"\0\0\0\nx\xff,1\n")
    resume()
    assert {"4", "6"} <= {line.split(",")[0] for line in table.read_text().splitlines()}


def test_a_bad_key_can_be_taken_back(run):
    with pytest.raises(SystemExit, match="KEY=null"):
        resume("trainer.limit_val_batches=0.1")
    resume("trainer.limit_val_batches=null")
    assert json.loads((run / "run.json").read_text())["finished"]


def test_a_checkpoint_with_changed_bytes_is_refused(run):
    content = bytearray((path := run / "checkpoints/last.ckpt").read_bytes())
    content[len(content) // 2 : len(content) // 2 + 2000] = bytes([1]) * 2000
    path.write_bytes(content)
    with pytest.raises(SystemExit, match="damaged"):
        resume()


def test_a_changed_description_is_refused(run):
    description = json.loads((path := run / "model/model.json").read_text())
    description["schedule"]["knee"] *= 2
    path.write_text(json.dumps(description))
    with pytest.raises(revgen.RevgenError, match="checksum"):
        revgen.load(run)


def test_a_model_that_was_handed_on_is_exported_again(run):
    shutil.move(run / "model", "given")
    main(["train", "resume=run"])
    assert revgen.load(run).digest() == revgen.load("given").digest()
    with pytest.raises(SystemExit, match="checkpoint up to date"):
        resume("trainer.enable_checkpointing=false")


def test_a_requeued_sweep_goes_on_past_its_finished_jobs():
    sweep = [*TRAIN, "data.size=4", "seed=0,1", "out=~draft", "-m"]
    main(sweep)
    first = revgen.load("~draft/0").digest()
    shutil.rmtree("~draft/1")
    main(sweep)
    assert revgen.load("~draft/0").digest() == first
    assert Path("~draft/1/model").is_dir()


@pytest.mark.parametrize(
    ("counts", "classes", "held_out"),
    [
        ({"bus": 3, "car": 3, "train": 3}, ("bus", "car", "train"), range(5)),
        ({"training_a": 9, "training_b": 9, "testing_a": 7}, ("a", "b"), [7]),
        ({"cat": 200, "dog": 200, "dog_test": 1}, ("cat", "dog"), range(8, 40)),
    ],
)
def test_split_names_are_read_from_their_neighbours(counts, classes, held_out):
    fill(**counts)
    images = sources.read("photos")
    assert images.classes == classes
    assert len(images.val) in held_out
