import importlib.util
import os
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

from revgen import RevgenError, read_images
from tests.data.folders import noise, ramps, read, save

posix = pytest.mark.skipif(os.name != "posix", reason="needs links and pipes")


def causes(skipped):
    return dict(line[:-1].split(" (", 1) for line in skipped)


@pytest.mark.parametrize(
    "labels",
    [
        {"a.png": None, "my cat (1).png": None, "写真.png": None},
        {"cat/1.png": "cat", "sea lion/1.png": "sea lion", "stray.png": None},
        {"2023/a.png": "2023", "2024/june/a.png": "2024", "2024/may/a.png": "2024"},
        {"all/cat/1.png": "cat", "all/dog/1.png": "dog", "cover.png": None},
        {"only/1.png": None, "only/2.png": None},
        {"train/cat/1.png": "cat", "train/dog/1.png": "dog", "val/dog/1.png": "dog"},
        {"cat/Train/1.png": "cat", "dog/Train/1.png": "dog", "dog/test/1.png": "dog"},
        {"train/a/1.png": "a", "train/b/1.png": "b", "test/new/1.png": None, "test/1.png": None},
        {"train/images/1.png": None, "val/images/1.png": None},
        {"training/0/1.png": "0", "training/1/1.png": "1", "testing/1/1.png": "1"},
        {"007/1.png": "007", "=1+1/1.png": "=1+1", "e\u0301te\u0301, 2024/1.png": "été, 2024"},
    ],
)
def test_folders_give_the_classes(labels):
    for name in labels:
        save(name)
    found = read_images("pics")
    assert dict(zip(found.files, found.labels, strict=True)) == labels


def test_images_stay_with_their_files_and_labels():
    names = [f"{'ab'[i % 2]}/{i}.png" for i in range(60)]
    for i, name in enumerate(names):
        save(name, np.dstack([noise(i, (4, 4, 2)), np.full((4, 4), i, np.uint8)]))
    save("a/30.jpg", b"")
    found, images = read_images("pics"), read("pics")
    assert [names[i] for i in found.images[:, 2, 0, 0]] == found.files == sorted(names)
    assert np.array_equal(images.train[:][:, 2, 0, 0] % 2, images.train.labels)
    assert np.array_equal(images.val[:][:, 2, 0, 0] % 2, images.val.labels)
    assert np.array_equal(images.val, found.images[np.array(found.splits) == "val"])


@pytest.mark.parametrize("held", ["val", "Valid", "x/validation", "TEST/deep"])
def test_a_validation_folder_is_never_trained_on_nor_are_copies_of_it(held, caplog):
    for name in "a.png", "testing/b.png", "test.png":
        save(name)
    save(f"{held}/c.png", noise())
    save("copy.bmp", noise())
    found = read_images("pics")
    splits = dict(zip(found.files, found.splits, strict=True))
    assert {name for name in splits if splits[name] == "val"} == {f"{held}/c.png", "copy.bmp"}
    assert "copies" in caplog.text


@pytest.mark.parametrize(
    "folders", [("valid", "invalid"), ("cat", "dog", "test"), ("bus", "train", "Test")]
)
@pytest.mark.parametrize("pattern", ["{}/1.png", "all/{}/june/1.png"])
def test_a_folder_that_may_be_a_class_or_a_split_is_refused_until_a_key_settles_it(
    folders, pattern
):
    for folder in folders:
        save(pattern.format(folder))
    if "train" not in folders or "june" not in pattern:  # train/june and test/june are a split.
        with pytest.raises(RevgenError, match=r"data\.split=content.*data\.split=folders"):
            read("pics")
    assert read("pics", split="content").classes == tuple(sorted(folders))
    assert len(read("pics", split="folders").val) == 1


def test_a_test_folder_that_repeats_the_classes_beside_it_is_a_split():
    for name in "cat/1.png", "dog/1.png", "test/cat/1.png":
        save(name)
    found = read_images("pics")
    assert (found.labels, found.splits) == (["cat", "dog", "cat"], ["train", "train", "val"])


def test_clutter_and_own_output_are_ignored_in_silence(caplog):
    save("a.png")
    for name in (
        *(".hidden.png", ".thumbs/a.png", "__MACOSX/a.png", "@eaDir/a.png"),
        *("runs/one/previews/1.png", "drawn/images/0.png", "drawn/grid.png", "look/grid.png"),
    ):
        save(name)
    save("judged/calibration.png")
    save("judged/scores.json", b"{}")
    for name in (
        "runs/one/config.yaml",
        "runs/one/run.json",
        "drawn/samples.json",
        "look/revgen_data.json",
    ):
        save(name, b"{}")
    for name in "a.txt", "Thumbs.db", "._a.jpg", "film.mp4", "README":
        save(name, b"BMW on a road, which starts as a bitmap does")
    assert read_images("pics").files == ["a.png"]
    assert read_images("pics/drawn").files == ["images/0.png"]
    assert read_images("pics/drawn/images").files == ["0.png"]
    assert not caplog.text


def test_unusable_files_are_counted_and_named_with_the_cause(caplog):
    jpeg, png = save("good.jpg", ramps(64, 64)).read_bytes(), save("good.png").read_bytes()
    huge = b"IHDR" + struct.pack(">2I", 12_000, 11_000) + png[24:29]
    cases = {
        "cut.jpg": (jpeg[:-50], "truncated"),
        "cut.png": (png[:100], "truncated"),
        "zero.png": (b"", "empty"),
        "page.jpg": (b"<html>", "not an image"),
        "huge.png": (png[:12] + huge + struct.pack(">I", zlib.crc32(huge)) + png[33:], "limit"),
        "more.7z": (b"PK\3\4", "extract"),
        "shot.nef": (png, "camera raw"),
    }
    if not importlib.util.find_spec("pillow_heif"):
        cases["phone.jpg"] = (b"\0\0\0\x18ftypheic" + bytes(40), "pillow-heif")
    for name, (content, _) in cases.items():
        save(name, content)
    for _ in ("decoded", "cached"):
        caplog.clear()
        found = read_images("pics")
        assert found.files == ["good.jpg", "good.png"]
        assert causes(found.skipped).keys() == cases.keys()
        assert all(word in causes(found.skipped)[name] for name, (_, word) in cases.items())
        assert f"Skipped {len(cases)} files: cut.jpg" in caplog.text


@posix
def test_links_are_followed_and_loops_visited_once():
    save("cat/a.png")
    save("b.png", folder="elsewhere/dogs")
    save("c.png", folder="elsewhere")
    for link, target in {
        "pics/dog": "elsewhere/dogs",
        "pics/cat/c.png": "elsewhere/c.png",
        "pics/alias": "pics/cat",
        "pics/cat/home": "pics",
        "pics/cat/above": ".",
        "elsewhere/dogs/back": "pics/cat",
        "pics/gone.png": "nowhere",
        "pics/self": "pics/self",
    }.items():
        Path(link).symlink_to(Path(target).absolute())
    os.mkfifo("pics/pipe.png")
    found = read_images("pics")
    assert found.files == ["cat/a.png", "cat/c.png", "dog/b.png"]
    assert causes(found.skipped) == {"gone.png": "a dead link", "self": "a dead link"}


@posix
def test_a_folder_linked_as_val_is_held_out_under_its_own_name_too():
    save("a/1.png")
    save("b/1.png")
    Path("pics/val").symlink_to("b")
    assert len(read("pics", split="folders").train) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow only text in names")
def test_names_that_are_not_text_can_be_printed():
    save("caf\udce9/1.png")
    save("tea/1.png")
    save("tea/\x1b[2J\udce9.png", b"")
    images = read("pics")
    assert images.classes == ("caf\\udce9", "tea")
    assert images.skipped == ("tea/\\x1b[2J\\udce9.png (an empty file)",)


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        ({}, "pics", "no folder pics"),
        ({}, "", "no folder"),
        ({".keep": b""}, "pics", "no images in pics"),
        ({"a.mp4": b"film"}, "pics", r"only other files \(1 \.mp4\)"),
        ({"a.png": b""}, "pics", r"no readable images in pics.*a\.png \(an empty"),
        ({"a.zip": b"PK"}, "pics/a.zip", "Cannot read the archive"),
        ({"a.png": None}, "pics/a.png", "one image"),
        (
            {"cover.png": None, "all.h5": bytes(9000)},
            "pics",
            r"cover\.png.*all\.h5 \(a file of arrays",
        ),
        (
            {"cover.png": None} | {f"{i}.dcm": b"x" for i in range(5)},
            "pics",
            r"Most of pics.*0\.dcm",
        ),
        ({"val/a.png": None}, "pics", "no images to train on in pics"),
    ],
)
def test_a_path_with_nothing_to_train_on_is_refused(files, path, message):
    for name, content in files.items():
        save(name, content)
    with pytest.raises(RevgenError, match=message):
        read(path)


@pytest.mark.parametrize(
    "options", [{"size": 1025}, {"size": [8]}, {"channels": 257}, {"fit": "stretch"}, {"cache": 1}]
)
def test_impossible_keys_are_refused_before_any_reading(options):
    with pytest.raises(RevgenError, match=f"data.{next(iter(options))}="):
        read("absent", **options)
