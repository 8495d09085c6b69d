"""The disk cache of prepared images, with a folder for each source and a subfolder for each spec.

    images-KEY/survey-KEY.json    the sizes and dtypes of a sample of the source's images
    images-KEY/SPEC/NAME.pixels   the prepared images as raw bytes, to be memory-mapped
    images-KEY/SPEC/index.npz     that file's name, shape and version, and per-image metadata

The index is written last and atomically, so an interrupted build leaves the old entry valid. Only
the owner can read the folders.
"""

import contextlib
import json
import logging
import math
import os
import secrets
import shutil
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import numpy as np
import PIL
from numpy.typing import ArrayLike

from revgen.data.duplicates import group_keys
from revgen.data.listing import stamp
from revgen.data.prepared import Pixels, chunks, digest, evenly_spaced, image_stats, memory_mapped
from revgen.errors import RevgenError
from revgen.storage.output import PathLike, cache_folder, whole_file

RECIPE = f"revgen 4, Pillow {PIL.__version__}"
"""Increase the number whenever images are prepared or stored differently, to invalidate caches."""
SPOT_CHECKS = 16

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class CacheEntry:
    """Cached images. `index` holds their "stats" and "groups", and what their `Build` returned."""

    pixels: Pixels
    index: dict[str, np.ndarray]


Build = Callable[[BinaryIO, CacheEntry | None], dict[str, ArrayLike]]
"""A function that writes prepared images to a file and returns the fields to store in the index.

These must include "shape" and "dtype", and may include "counts", the number of images in each
source file. The second argument is the outdated entry, if any, to copy unchanged images from.
"""


@dataclass(frozen=True)
class Cache:
    """The cache folder of one source. Entries built for another `version` are outdated."""

    folder: Path
    version: str

    @classmethod
    def of(cls, source: Path | str, version: object, cache: PathLike | None) -> "Cache":
        """Locate the cache of a path or a hub address, under `cache` or the default folder."""
        home = cache_folder(cache)
        if isinstance(source, Path) and home.is_relative_to(source := source.resolve()):
            raise RevgenError(
                f"The cache, {home}, would be inside {source}, where revgen writes nothing. "
                "Set data.cache= to a folder outside it."
            )
        return cls(home / f"images-{_hashed(str(source))}", f"{RECIPE}, {version}")

    def survey(self, key: object, make: Callable[[], Any]) -> Any:
        """Return the cached result of `make()` for this key, after a round trip through JSON."""
        path = self.folder / f"survey-{_hashed(key)}.json"
        with self._locked():
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
                return json.loads(path.read_bytes())[self.version]
            text = json.dumps({self.version: make()})
            with _private_file(path) as file:
                file.write(text.encode())
            return json.loads(text)[self.version]

    def images(self, spec: object, build: Build) -> CacheEntry:
        """Return the entry for `spec`, and build it first if it is missing, outdated or damaged.

        A file lock makes other processes wait for that build instead of repeating it.
        """
        with self._locked():
            (folder := self.folder / _hashed(spec)).mkdir(0o700, exist_ok=True)
            entry = _load(folder)
            _remove_stale_pixels(entry, folder)
            if entry is None or entry.index["version"] != self.version:
                entry = _store(folder, self.version, build, entry)
                _remove_stale_pixels(entry, folder)
            return entry

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.folder.mkdir(0o700, exist_ok=True)
            lock = filelock.FileLock(self.folder / "lock", mode=0o600)
            try:
                held = lock.acquire(timeout=2)
            except filelock.Timeout:
                log.warning("Waiting for another process, which is preparing the same images.")
                held = lock.acquire()
            with held:
                yield
        except OSError as error:
            raise RevgenError(
                f"Cannot use the cache in {self.folder.parent}: {error.strerror or error}. Set "
                "data.cache= to another folder, or lower data.size."
            ) from error


def check_room(file: BinaryIO, shape: tuple[int, ...], dtype: str) -> None:
    """Raise an error if the disk of `file` has too little free space for images of this shape."""
    folder = Path(file.name).parent
    needed, free = math.prod(shape) * np.dtype(dtype).itemsize, shutil.disk_usage(folder).free
    if needed > free:
        raise RevgenError(
            f"{shape[0]:,} images of {shape[2]}x{shape[3]} pixels need {needed / 1e9:,.1f} GB, and "
            f"{folder.parents[1]} has {free / 1e9:,.1f} GB free. Lower data.size, or set "
            "data.cache= to a folder on a larger disk."
        )


def _hashed(key: object) -> str:
    return f"{digest(ascii(key).encode()):016x}"


@contextlib.contextmanager
def _private_file(path: Path) -> Iterator[BinaryIO]:
    with whole_file(path) as scratch, scratch.open("wb") as file:
        scratch.chmod(0o600)
        yield file
        file.flush()
        os.fsync(file.fileno())


def _load(folder: Path) -> CacheEntry | None:
    """Open the entry in a folder, or return None if it is missing, damaged or of another recipe.

    A few images are checked against their hashes, or all if the file was modified since the build.
    """
    with contextlib.suppress(OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
        with (folder / "index.npz").open("rb") as file:
            index = dict(np.load(file))
        path, stats = folder / str(index["pixels"]), index["stats"]
        pixels = memory_mapped(path, tuple(index["shape"].tolist()), str(index["dtype"]))
        is_untouched = str(stamp(path.name, path.stat())) == index["stamp"]
        rows = evenly_spaced(len(stats), SPOT_CHECKS) if is_untouched else slice(None)
        if index["recipe"] == RECIPE and (image_stats(pixels.array[rows]) == stats[rows]).all():
            return CacheEntry(pixels, index)
    return None


def _remove_stale_pixels(entry: CacheEntry | None, folder: Path) -> None:
    """Delete every pixel file but the entry's: old versions, and leftovers of killed builds."""
    for path in folder.glob("*.pixels*"):
        if entry is None or path != entry.pixels.file:
            with contextlib.suppress(OSError):  # Windows cannot delete a memory-mapped file.
                path.unlink()


def _store(folder: Path, version: str, build: Build, previous: CacheEntry | None) -> CacheEntry:
    """Run `build`, compute the hashes and near-duplicate groups, and write the index."""
    path = folder / f"{secrets.token_hex(8)}.pixels"
    with _private_file(path) as file:
        fields = build(file, previous)
    pixels = memory_mapped(path, tuple(np.ravel(fields["shape"]).tolist()), str(fields["dtype"]))
    stats = image_stats(pixels.array)
    if pixels.array.shape[1] == 3 and not stats["colour"].any():  # All grey: store one channel.
        path = path.with_stem(f"{path.stem}-grey")
        with _private_file(path) as file:
            file.writelines(chunk[:, :1].tobytes() for chunk in chunks(pixels.array))
        pixels = memory_mapped(path, pixels.array[:, :1].shape, "uint8")

    counts = np.ravel(fields.get("counts", len(stats)))
    files = np.arange(len(counts)).repeat(counts)
    fields |= {"recipe": RECIPE, "version": version, "shape": pixels.array.shape, "stats": stats}
    fields |= {"pixels": path.name, "stamp": str(stamp(path.name, path.stat()))}
    fields["groups"] = group_keys(pixels.array, stats["luma_digest"], files)
    index: dict[str, Any] = {key: np.asarray(value) for key, value in fields.items()}
    with _private_file(folder / "index.npz") as file:
        np.savez(file, **index)
    return CacheEntry(pixels, index)
