"""Archives, tables and label files give what the same images give in a plain folder."""

import json
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

from revgen import RevgenError, read_images
from tests.data.folders import noise, read, save

NAMES = [
    f"{split}/{kind}/{i}.png"
    for split in ("train", "val")
    for kind in ("cat", "été")
    for i in range(3)
]
CLASSES = ["a", "b", "a", "b"]


@pytest.fixture
def folder():
    for name in NAMES:
        save(name)
    return read("pics")


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_is_the_set_that_it_holds(folder, kind):
    save("__MACOSX/train/._0.png", b"junk")
    assert read(shutil.make_archive("all", kind, "pics")).fingerprint == folder.fingerprint


def test_shards_are_one_set_and_the_picture_beside_them_is_left_out(folder):
    save("banner.png", folder="shards")
    for number, names in enumerate([NAMES[:2], NAMES[2:6], NAMES[6:]]):
        split = names[0].split("/")[0]
        with tarfile.open(f"shards/pets_{split}-{number:05d}.tar", "w") as archive:
            for name in names:
                archive.add(f"pics/{name}", name.partition("/")[2])
    found = read("shards")
    assert found.fingerprint == folder.fingerprint
    assert [line.split()[0] for line in found.skipped] == ["banner.png"]


def test_an_archive_beside_its_extracted_images_is_not_read_twice(folder):
    shutil.move(shutil.make_archive("all", "zip", "pics"), "pics")
    assert read("pics").fingerprint == folder.fingerprint


def test_the_names_in_an_archive_write_nothing(tmp_path):
    content = save("a.png").read_bytes()
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name in "../up.png", f"{tmp_path}/absolute.png", "back\\slash.png":
            archive.writestr(zipfile.ZipInfo(name), content)
    before = sorted(tmp_path.rglob("*"))
    assert len(read_images("a.zip").images) == 3
    assert sorted(tmp_path.rglob("*")) == before
    assert not (tmp_path.parent / "up.png").exists()


@pytest.mark.parametrize("kind", ["zip", "gztar", "tar"])
def test_an_archive_that_was_cut_short_is_refused(folder, kind):
    path = Path(shutil.make_archive("all", kind, "pics"))
    path.write_bytes(path.read_bytes()[: 4096 if kind == "tar" else path.stat().st_size * 2 // 3])
    with pytest.raises(RevgenError, match="Cannot read the archive"):
        read(path)


def test_parquet_files_and_the_hub_give_images_classes_and_splits(folder, monkeypatch):
    import datasets

    features = {"img": datasets.Image(), "label": datasets.ClassLabel(names=["été", "cat"])}
    save("banner.png", folder="set")
    for split, names in ("train", NAMES[:6]), ("test", NAMES[6:]):
        rows = {"img": [{"bytes": Path("pics", name).read_bytes()} for name in names]}
        rows["label"] = [int("cat" in name) for name in names]
        table = datasets.Dataset.from_dict(rows, datasets.Features(features))
        table.to_parquet(f"set/data/{split}-00000-of-00001.parquet")
    assert read("set").fingerprint == folder.fingerprint

    def load_dataset(name):  # The hub's copy has its images as files.
        assert name == "owner/pets"
        parts = {"train": NAMES[:6], "test": NAMES[6:]}.items()
        rows = {k: {"img": [f"pics/{x}" for x in v], "label": 3 * [1] + 3 * [0]} for k, v in parts}
        return {
            k: datasets.Dataset.from_dict(v, datasets.Features(features)) for k, v in rows.items()
        }

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read("hf://owner/pets").fingerprint == folder.fingerprint


def test_webdataset_labels_and_archives_that_are_named_after_classes_give_classes():
    for kind in "n0144", "n0153":
        save("1.png", noise(int(kind[1:])), folder=kind)
        shutil.make_archive(f"by_name/{kind}", "tar", kind)
        save("1.cls", kind[-1:].encode(), folder=kind)
        shutil.make_archive(f"shards/{kind}", "tar", kind)
    assert (read("by_name").classes, read("shards").classes) == (("n0144", "n0153"), ("3", "4"))


def lines(pattern):
    return "".join(pattern.format(i % 3, i, label) for i, label in enumerate(CLASSES))


@pytest.fixture
def unsorted():
    for i in range(4):
        save(f"0{i % 3}/{i}.png", noise(i))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("dataset.json", '{"labels": [' + lines('["0{}/{}.png", "{}"],')[:-1] + "]}"),
        ("metadata.jsonl", lines('{{"file_name": "./0{}/{}.png", "label": "{}"}}\r\n') + "\n"),
        ("metadata.csv", "My pets,\n,\nfile_name,label\n" + lines("0{}/{}.png,{}\n")),
        ("metadata.csv", "file_name,text,label\n" + lines('0{}/{}.png,"x, y",{}\n')),
        ("metadata.csv", "\ufeffFile_Name; Class\r\n" + lines("0{}\\{}.png; {}\r\n") + ";\r\n"),
    ],
)
def test_a_label_file_gives_the_classes_in_a_folder_and_in_an_archive(unsorted, name, content):
    save(name, content.encode())
    for source in "pics", shutil.make_archive("all", "zip", ".", "pics"):
        found = read_images(source)
        assert [
            label
            for _, label in sorted(zip((x[-5] for x in found.files), found.labels, strict=True))
        ] == CLASSES


@pytest.mark.parametrize(
    ("name", "content", "classes"),
    [
        ("dataset.json", '{"labels": null}', ()),
        ("dataset.json", '{"labels": {"background": 0}}', ("00", "01", "02")),
        ("metadata.csv", "file_name,text\n00/0.png,a caption, unquoted\n", ("00", "01", "02")),
        (
            "metadata.csv",
            "file_name,label\n00/0.png,1.0\n01/1.png,007\n02/2.png,-1\n",
            ("007", "1"),
        ),
    ],
)
def test_label_files_may_say_that_there_are_no_classes_or_say_nothing(
    unsorted, name, content, classes
):
    save(name, content.encode())
    assert read("pics").classes == classes


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("dataset.json", json.dumps({"labels": [["00/0.png", [0.2, 0.8]]]}).encode(), "a list"),
        ("metadata.csv", b"file_name;label\n00/0.png;0,5\n", "a label is 0.5"),
        ("metadata.csv", b"file_name,label\n00/0.png,0.5\n", "a label is 0.5"),
        ("metadata.csv", b"file_name,label\n00/0.png,caf\xe9\n", "another encoding"),
        ("metadata.csv", b"file_name,label\n0.jpg,cat\n", "names none of the images"),
        ("metadata.csv", b"file_name,label\n00/0.png,a\n00/0.png,b\n", "two labels"),
        ("metadata.jsonl", b'{"file_name": "00/0.png", "lab', "in metadata.jsonl"),
    ],
)
def test_labels_that_cannot_be_used_are_refused_unless_none_are_wanted(
    unsorted, name, content, cause
):
    save(name, content)
    with pytest.raises(RevgenError, match=rf"{cause}.*data\.labels=false"):
        read("pics")
    assert np.shape(read("pics", labels=False).rows) == (4, 3, 6, 10)
