"""The named data sets: the demo that ships with revgen, and those of torchvision."""

import gzip
import http.client
import os
import socket
import struct
import tempfile
import zlib
from importlib import resources
from pathlib import Path

import numpy as np

from revgen.data.images import ImageSet
from revgen.errors import RevgenError

TORCHVISION = {"fashion_mnist": "FashionMNIST", "mnist": "MNIST", "cifar10": "CIFAR10"}
NAMES = ("demo", *TORCHVISION)
CIFAR_FOLDER = "cifar-10-batches-py"
TIMEOUT_SECONDS = 15


def read_named(name: str, root: Path | None) -> ImageSet:
    """A data set, with its test part held out.

    Args:
        name: One of NAMES.
        root: A copy on disk, which is only read. Without one, the set is downloaded once.
    """
    if name == "demo":
        with (resources.files("revgen.data") / "demo/images.npz").open("rb") as file:
            parts = np.load(file)
            return ImageSet(parts["train"][:, None], parts["val"][:, None])
    root = root or _download(name)
    if name == "cifar10":
        return _read_cifar(root)
    return ImageSet(_read_idx(name, root, "train"), _read_idx(name, root, "t10k"))


def _download(name: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "revgen")
    if (cache / name).is_dir():
        return cache / name
    from torchvision import datasets  # slow to import

    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)  # torchvision sets none, and would wait for ever.
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            getattr(datasets, TORCHVISION[name])(Path(scratch, name), download=True)
            Path(scratch, name).rename(cache / name)
    except (OSError, RuntimeError, http.client.HTTPException) as error:
        if not (cache / name).is_dir():  # unless another run has just fetched it
            raise RevgenError(
                f"Could not download {name}: {str(error).strip().splitlines()[-1]}. Point "
                "data.root= at a copy on disk, or use data=demo, which needs no network."
            ) from error
    finally:
        socket.setdefaulttimeout(before)
    return cache / name


def _read_idx(name: str, root: Path, part: str) -> np.ndarray:
    """torchvision reads these files only unpacked and in its own layout, so they are read here."""
    file = f"{part}-images-idx3-ubyte"
    folders = (root / TORCHVISION[name] / "raw", root / "raw", root)
    paths = [folder / (file + suffix) for folder in folders for suffix in ("", ".gz")]
    path = next((path for path in paths if path.is_file()), None)
    if path is None:
        raise _no_copy(name, root, f"{file}.gz")
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix else path.read_bytes()
        count, height, width = struct.unpack_from(">3I", content, offset=4)
        return np.frombuffer(content, np.uint8, offset=16).reshape(count, 1, height, width)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise RevgenError(f"{path} is damaged ({error}). Fetch it again.") from error


def _read_cifar(root: Path) -> ImageSet:
    from torchvision.datasets import CIFAR10

    parent = root.parent if root.name == CIFAR_FOLDER else root
    try:  # torchvision checks each file's digest before it unpickles it.
        parts = [CIFAR10(parent, train=train).data for train in (True, False)]
    except RuntimeError as error:
        raise _no_copy("cifar10", root, f"an intact, unpacked {CIFAR_FOLDER}") from error
    return ImageSet(*(part.transpose(0, 3, 1, 2) for part in parts))


def _no_copy(name: str, root: Path, wanted: str) -> RevgenError:
    return RevgenError(
        f"There is no copy of {name} in {root}. Point data.root= at the folder that holds "
        f"{wanted}, or leave it out to download the set."
    )
