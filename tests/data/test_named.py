import functools
import gzip
import hashlib
import http.server
import pickle
import shutil
import socket
import struct
import threading
from importlib import resources
from pathlib import Path

import numpy as np
import pytest
from torchvision import datasets

from revgen import RevgenError
from revgen.data.named import _download
from tests.data.folders import read
from tests.models import random_images

TRAIN, TEST = random_images(30, (1, 28, 28)), random_images(10, (1, 28, 28), seed=1)


def write_idx(folder, suffix=".gz"):
    folder.mkdir(parents=True)
    pack = gzip.compress if suffix else bytes
    for part, images in ("train", TRAIN), ("t10k", TEST):
        pixels = struct.pack(">4I", 2051, len(images), 28, 28) + images.tobytes()
        labels = struct.pack(">2I", 2049, len(images)) + bytes(range(10)) * (len(images) // 10)
        (folder / f"{part}-images-idx3-ubyte{suffix}").write_bytes(pack(pixels))
        (folder / f"{part}-labels-idx1-ubyte{suffix}").write_bytes(pack(labels))


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A local server in place of MNIST's mirrors. Returns the folder that it serves."""
    write_idx(served := tmp_path / "served")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(datasets.MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        monkeypatch.setattr(
            datasets.MNIST, "resources", [(p.name, md5(p)) for p in served.iterdir()]
        )
        yield served
        server.shutdown()


def test_the_demo_is_small_labelled_credited_and_split():
    folder, images = resources.files("revgen.data") / "demo", read("demo")
    assert (images.train.shape, images.val.shape) == ((6000, 1, 28, 28), (500, 1, 28, 28))
    assert not {x.tobytes() for x in images.train[:]} & {x.tobytes() for x in images.val[:]}
    saved = np.load(folder / "images.npz")
    names = np.array(images.classes)[images.train.labels]
    assert np.array_equal(names, saved["classes"][saved["train_labels"]])
    assert np.bincount(images.train.labels).tolist() == [600] * 10
    assert len((folder / "images.npz").read_bytes()) < 3_000_000
    assert "Zalando" in (folder / "LICENSE").read_text()


@pytest.mark.parametrize(("inner", "suffix"), [(".", ".gz"), (".", ""), ("FashionMNIST/raw", "")])
def test_a_copy_on_disk_is_read_and_left_alone(inner, suffix):
    write_idx(Path("copy", inner), suffix)
    before = sorted(Path("copy").rglob("*"))
    images = read("fashion_mnist", root=Path("copy"))
    assert np.array_equal(images.train, TRAIN)
    assert np.array_equal(images.val, TEST)
    assert [images.classes[label] for label in images.val.labels] == datasets.FashionMNIST.classes
    assert sorted(Path("copy").rglob("*")) == before


@pytest.mark.parametrize("name", ["mnist", "cifar10"])
def test_a_root_without_the_set_is_refused(name, tmp_path):
    with pytest.raises(RevgenError, match=f"no copy of {name}"):
        read(name, root=tmp_path)


def test_a_truncated_file_is_named():
    write_idx(Path("copy"))
    path = Path("copy/train-images-idx3-ubyte.gz")
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(RevgenError, match=r"train-images.* is damaged"):
        read("mnist", root=Path("copy"))


def test_a_failed_download_names_the_cure_and_a_later_one_is_kept(mirror):
    mirror.rename("away")
    with pytest.raises(RevgenError, match=r"Could not download mnist: .*404.*data\.root="):
        read("mnist")
    Path("away").rename(mirror)
    assert np.array_equal(read("mnist").train, TRAIN)
    mirror.rename("away")
    assert np.array_equal(read("mnist").val, TEST)


def test_a_silent_mirror_is_given_up_without_a_timeout_for_other_sockets(mirror, monkeypatch):
    monkeypatch.setattr("revgen.data.named.TIMEOUT_SECONDS", 0.5)
    monkeypatch.delattr(socket, "setdefaulttimeout")
    monkeypatch.setattr(datasets.MNIST, "resources", datasets.MNIST.resources[:1])
    with socket.create_server(("127.0.0.1", 0)) as silent:
        datasets.MNIST.mirrors.insert(0, f"http://127.0.0.1:{silent.getsockname()[1]}/")
        (fetched,) = _download("mnist", Path("cache")).iterdir()
    assert fetched.read_bytes() == (mirror / fetched.name).read_bytes()


def test_a_download_with_other_bytes_is_refused(mirror):
    next(mirror.iterdir()).write_text("Please log in")
    with pytest.raises(RevgenError, match="fails its checksum"):
        read("mnist")


@pytest.mark.parametrize("root", [".", "cifar-10-batches-py", None])
def test_cifar_comes_through_torchvision(root, monkeypatch):
    images, folder = random_images(6, (3, 32, 32)), Path("cifar-10-batches-py")
    folder.mkdir()
    for name, part in ("train", images[:4]), ("test", images[4:]):
        batch = {
            "data": part.reshape(len(part), -1),
            "labels": list(range(len(part))),
            "names": ["a"],
        }
        (folder / name).write_bytes(pickle.dumps(batch))
        monkeypatch.setattr(datasets.CIFAR10, f"{name}_list", [[name, md5(folder / name)]])
    meta = {"filename": "test", "key": "names", "md5": md5(folder / "test")}
    monkeypatch.setattr(datasets.CIFAR10, "meta", meta)
    archive = Path(shutil.make_archive("served", "gztar", base_dir=folder)).absolute()
    monkeypatch.setattr(datasets.CIFAR10, "url", archive.as_uri())
    monkeypatch.setattr(datasets.CIFAR10, "tgz_md5", md5(archive))
    found = read("cifar10", root=root and Path(root))
    assert np.array_equal(np.concatenate([found.train, found.val]), images)
    assert [found.classes[label] for label in found.val.labels] == ["airplane", "automobile"]
