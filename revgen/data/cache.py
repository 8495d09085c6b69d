"""The cache of prepared images: one private folder for each source and size.

    images-KEY/NAME.pixels   the images as bare bytes, to be memory-mapped
    images-KEY/index.npz     that file's name and shape, its version, and facts about each image
    white-N/images-KEY/      the same, for 16-bit files read with another white than their own

The index is replaced last and in one move, so a build that is cut short changes nothing.
"""

import contextlib
import logging
import math
import os
import secrets
import shutil
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import filelock
import numpy as np
import PIL
from numpy.typing import ArrayLike

from revgen.data.images import Size, asked_size
from revgen.data.pixels import Pixels, digest, mapped, measure, pieces
from revgen.errors import RevgenError
from revgen.storage.output import PathLike, as_path, whole_file

RECIPE = f"revgen 2, Pillow {PIL.__version__}"
"""Count up with any change to how pixels are prepared or stored."""

log = logging.getLogger(__name__)


class Entry(NamedTuple):
    """Prepared images. `facts` holds their "traits", and whatever their builder returned."""

    pixels: Pixels
    facts: dict[str, np.ndarray]


Build = Callable[[BinaryIO, Entry | None], dict[str, ArrayLike]]
"""Writes uint8 images to a file, and returns their "shape" and anything else to be kept. It is
also given the entry that is being replaced, to copy from."""


def cache_folder(cache: PathLike | None) -> Path:
    """`cache`, or by default revgen's folder in the user's cache."""
    if cache is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "revgen")
    return as_path(cache).resolve()


def cached(source: Path, size: Size, version: int, build: Build, cache: PathLike | None) -> Entry:
    """The entry for this version of a source. If it is missing, one process builds it."""
    home, source = cache_folder(cache), source.resolve()
    if home.is_relative_to(source):
        raise RevgenError(
            f"The cache, {home}, would be inside {source}, where revgen writes nothing. "
            "Set data.cache= to a folder outside it."
        )
    folder = _folder_for(home, source, asked_size(size), version)
    try:
        with _locked(folder):
            entry = _load(folder)
            _drop_all_but(entry, folder)
            if entry is None or entry.facts["version"] != str(version):
                entry = _store(folder, version, build, entry)
                _drop_all_but(entry, folder)
            return entry
    except OSError as error:
        raise RevgenError(
            f"Cannot use the cache in {home}: {error.strerror or error}. Set data.cache= to "
            "another folder, or lower data.size."
        ) from error


def check_room(file: BinaryIO, shape: tuple[int, ...]) -> None:
    """Refuse to start on images that the disk could not hold."""
    folder = Path(file.name).parent
    needed, free = math.prod(shape), shutil.disk_usage(folder).free
    if needed > free:
        raise RevgenError(
            f"{shape[0]:,} images of {shape[2]}x{shape[3]} pixels need {needed / 1e9:,.1f} GB, and "
            f"{folder.parent} has {free / 1e9:,.1f} GB free. Lower data.size, or set data.cache= "
            "to a folder on a larger disk."
        )


def _folder_for(home: Path, source: Path, size: tuple[int, int] | None, version: int) -> Path:
    """A resumed run asks for the size that it first left to the images, and gets that entry."""
    asked, chosen = (
        home / f"images-{digest(ascii((str(source), key)).encode()):016x}" for key in (size, None)
    )
    entry = _load(chosen) if size else None
    fits = entry and entry.pixels.array.shape[2:] == size and entry.facts["version"] == str(version)
    return chosen if fits else asked


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    lock = filelock.FileLock(folder / "lock", mode=0o600)
    try:
        held = lock.acquire(timeout=2)
    except filelock.Timeout:
        log.warning("Waiting for another process, which is preparing the same images.")
        held = lock.acquire()
    with held:
        yield


@contextlib.contextmanager
def _private_file(path: Path) -> Iterator[BinaryIO]:
    with whole_file(path) as scratch, scratch.open("wb") as file:
        scratch.chmod(0o600)
        yield file
        file.flush()
        os.fsync(file.fileno())


def _load(folder: Path) -> Entry | None:
    """None if the entry is missing, damaged or from another recipe."""
    with contextlib.suppress(OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
        with (folder / "index.npz").open("rb") as file:
            index = dict(np.load(file))
        if index["recipe"] == RECIPE:
            return Entry(
                mapped(folder / str(index["pixels"]), tuple(index["shape"].tolist())), index
            )
    return None


def _drop_all_but(entry: Entry | None, folder: Path) -> None:
    """Remove superseded pixels, and those of a build that was killed."""
    for path in folder.glob("*.pixels*"):
        if entry is None or path != entry.pixels.file:
            with contextlib.suppress(OSError):  # Windows keeps a file that a run has mapped.
                path.unlink()


def _store(folder: Path, version: int, build: Build, earlier: Entry | None) -> Entry:
    path = folder / f"{secrets.token_hex(8)}.pixels"
    with _private_file(path) as file:
        facts = build(file, earlier)
    pixels = mapped(path, tuple(np.ravel(facts["shape"]).tolist()))
    traits = measure(pixels.array)
    if pixels.array.shape[1] == 3 and not traits["colour"].any():
        path = path.with_stem(f"{path.stem}-grey")
        with _private_file(path) as file:
            file.writelines(piece[:, :1].tobytes() for piece in pieces(pixels.array))
        pixels = mapped(path, pixels.array[:, :1].shape)

    facts |= {"recipe": RECIPE, "version": str(version), "pixels": path.name}
    facts |= {"shape": pixels.array.shape, "traits": traits}
    index: dict[str, Any] = {key: np.asarray(value) for key, value in facts.items()}
    with _private_file(folder / "index.npz") as file:
        np.savez(file, **index)
    return Entry(pixels, index)
