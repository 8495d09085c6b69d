"""The named data sets: the demo that ships with revgen, MNIST, Fashion-MNIST and CIFAR-10."""

import dataclasses
import gzip
import http.client
import shutil
import struct
import tempfile
import urllib.request
import zlib
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from revgen.data.array_reader import read_arrays
from revgen.data.spec import Request
from revgen.data.splitting import LoadedImages
from revgen.errors import RevgenError
from revgen.storage.output import as_path, cache_folder

TORCHVISION = {"fashion_mnist": "FashionMNIST", "mnist": "MNIST", "cifar10": "CIFAR10"}
NAMES = ("demo", *TORCHVISION)
CLOTHES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
CLASSES = {
    "demo": CLOTHES,
    "fashion_mnist": CLOTHES,
    "mnist": tuple("0123456789"),
    "cifar10": (
        *("airplane", "automobile", "bird", "cat", "deer"),
        *("dog", "frog", "horse", "ship", "truck"),
    ),
}
CIFAR_FOLDER = "cifar-10-batches-py"
TIMEOUT_SECONDS = 15


class Split(NamedTuple):
    """The training or the test split: uint8 images (N, C, H, W) and their class indices."""

    images: np.ndarray
    labels: ArrayLike


def read_named(name: str, request: Request) -> LoadedImages:
    """Load one of NAMES with its standard split. It is downloaded once, unless `root` is given."""
    if name == "demo":
        with (resources.files("revgen.data") / "demo/images.npz").open("rb") as file:
            saved = np.load(file)
            parts = [Split(saved[key][:, None], saved[f"{key}_labels"]) for key in ("train", "val")]
    else:
        given = request.root
        root = as_path(given) if given else _download(name, cache_folder(request.cache))
        parts = _read_cifar(root) if name == "cifar10" else _read_mnist(name, root)
    images, labels = (np.concatenate(both) for both in zip(*parts, strict=True))
    return dataclasses.replace(
        read_arrays(images, request, near_duplicates=False),
        class_names=[CLASSES[name][label] for label in labels],
        held_out=np.arange(len(images)) >= len(parts[0].images),
    )


def _download(name: str, cache: Path) -> Path:
    if (cache / name).is_dir():
        return cache / name
    from torchvision import datasets  # Slow to import.
    from tqdm import tqdm

    def fetch(urls: list[str], path: Path, md5: str) -> None:
        """Download from the first mirror that works. torchvision's downloader has no timeout."""
        for url in urls:
            try:
                with (
                    urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response,
                    tqdm.wrapattr(
                        response, "read", int(response.headers["Content-Length"] or 0)
                    ) as counted,
                    path.open("wb") as file,
                ):
                    shutil.copyfileobj(counted, file)
                if not datasets.utils.check_integrity(path, md5):
                    raise OSError(f"{url} fails its checksum")
                return
            except (OSError, http.client.HTTPException):
                if url == urls[-1]:
                    raise

    source = getattr(datasets, TORCHVISION[name])
    try:
        cache.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            (root := Path(scratch, name)).mkdir()
            if name == "cifar10":
                fetch([source.url], archive := Path(scratch, source.filename), source.tgz_md5)
                datasets.utils.extract_archive(archive, root)
            else:
                for file, md5 in source.resources:
                    fetch([mirror + file for mirror in source.mirrors], root / file, md5)
            root.rename(cache / name)
    except (OSError, RuntimeError, http.client.HTTPException) as error:
        if not (cache / name).is_dir():  # Another process may have just downloaded it.
            raise RevgenError(
                f"Could not download {name}: {str(error).strip().splitlines()[-1]}. Point "
                "data.root= at a copy on disk, or use data=demo, which needs no network."
            ) from error
    return cache / name


def _read_mnist(name: str, root: Path) -> list[Split]:
    parts = []
    for part in ("train", "t10k"):
        images = _read_idx(name, root, f"{part}-images-idx3-ubyte")
        labels = _read_idx(name, root, f"{part}-labels-idx1-ubyte")
        if images.ndim != 3 or labels.shape != images.shape[:1] or (labels > 9).any():
            raise RevgenError(
                f"The {part} files in {root} are not those of {name}. Fetch it again."
            )
        parts.append(Split(images[:, None], labels))
    return parts


def _read_idx(name: str, root: Path, file: str) -> np.ndarray:
    """Read an IDX file, gzipped or not. torchvision reads only unpacked files in its layout."""
    folders = (root / TORCHVISION[name] / "raw", root / "raw", root)
    paths = [folder / (file + suffix) for folder in folders for suffix in ("", ".gz")]
    path = next((path for path in paths if path.is_file()), None)
    if path is None:
        raise _no_copy(name, root, f"{file}.gz")
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix else path.read_bytes()
        shape = struct.unpack_from(f">{content[3]}I", content, offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
    except (OSError, EOFError, IndexError, ValueError, struct.error, zlib.error) as error:
        raise RevgenError(f"{path} is damaged ({error}). Fetch it again.") from error


def _read_cifar(root: Path) -> list[Split]:
    from torchvision.datasets import CIFAR10

    parent = root.parent if root.name == CIFAR_FOLDER else root
    try:  # torchvision checks each file's digest before it unpickles it.
        parts = [CIFAR10(parent, train=train) for train in (True, False)]
    except RuntimeError as error:
        raise _no_copy("cifar10", root, f"an intact, unpacked {CIFAR_FOLDER}") from error
    return [Split(part.data.transpose(0, 3, 1, 2), part.targets) for part in parts]


def _no_copy(name: str, root: Path, wanted: str) -> RevgenError:
    return RevgenError(
        f"There is no copy of {name} in {root}. Point data.root= at the folder that holds "
        f"{wanted}, or leave it out to download the set."
    )
