"""The cache of prepared images: a private folder for each source, and in it one for each form.

    images-KEY/survey-KEY.json    what a sample of the source's images is like
    images-KEY/FORM/NAME.pixels   the images as bare bytes, to be memory-mapped
    images-KEY/FORM/index.npz     that file's name and shape, its version, and facts on each image

The index is replaced last and in one move, so a build that is cut short changes nothing.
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
from typing import Any, BinaryIO, NamedTuple

import filelock
import numpy as np
import PIL
from numpy.typing import ArrayLike

from revgen.data.duplicates import group_keys
from revgen.data.listing import stamp
from revgen.data.prepared import Pixels, digest, evenly_spaced, image_stats, mapped, pieces
from revgen.errors import RevgenError
from revgen.storage.output import PathLike, cache_folder, whole_file

RECIPE = f"revgen 3, Pillow {PIL.__version__}"
"""Count up with any change to how pixels are prepared or stored."""
SPOT_CHECKS = 16

log = logging.getLogger(__name__)


class Entry(NamedTuple):
    """Prepared images. `facts` holds their "traits" and "groups", and what their builder gave."""

    pixels: Pixels
    facts: dict[str, np.ndarray]


Build = Callable[[BinaryIO, Entry | None], dict[str, ArrayLike]]
"""Writes images to a file, and returns their "shape", their "dtype" and anything else to be kept,
such as the "counts" of images in each of their files. It is also given the entry that is being
replaced, to copy from."""


@dataclass(frozen=True)
class Cache:
    """The cache of one version of one source."""

    folder: Path
    version: str

    @classmethod
    def of(cls, source: Path | str, version: object, cache: PathLike | None) -> "Cache":
        """That of a folder, a file or an address, in `cache` or in the user's cache folder."""
        home = cache_folder(cache)
        if isinstance(source, Path) and home.is_relative_to(source := source.resolve()):
            raise RevgenError(
                f"The cache, {home}, would be inside {source}, where revgen writes nothing. "
                "Set data.cache= to a folder outside it."
            )
        return cls(home / f"images-{_name(str(source))}", f"{RECIPE}, {version}")

    def survey(self, key: object, make: Callable[[], Any]) -> Any:
        """What `make` returns for this version and key, as JSON gives it back."""
        path = self.folder / f"survey-{_name(key)}.json"
        with self._locked():
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
                return json.loads(path.read_bytes())[self.version]
            text = json.dumps({self.version: make()})
            with _private_file(path) as file:
                file.write(text.encode())
            return json.loads(text)[self.version]

    def images(self, spec: object, build: Build) -> Entry:
        """The entry in this form. If it is missing, outdated or damaged, one process builds it."""
        with self._locked():
            (folder := self.folder / _name(spec)).mkdir(0o700, exist_ok=True)
            entry = _load(folder)
            _drop_all_but(entry, folder)
            if entry is None or entry.facts["version"] != self.version:
                entry = _store(folder, self.version, build, entry)
                _drop_all_but(entry, folder)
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
    """Refuse to start on images that the disk could not hold."""
    folder = Path(file.name).parent
    needed, free = math.prod(shape) * np.dtype(dtype).itemsize, shutil.disk_usage(folder).free
    if needed > free:
        raise RevgenError(
            f"{shape[0]:,} images of {shape[2]}x{shape[3]} pixels need {needed / 1e9:,.1f} GB, and "
            f"{folder.parents[1]} has {free / 1e9:,.1f} GB free. Lower data.size, or set "
            "data.cache= to a folder on a larger disk."
        )


def _name(key: object) -> str:
    return f"{digest(ascii(key).encode()):016x}"


@contextlib.contextmanager
def _private_file(path: Path) -> Iterator[BinaryIO]:
    with whole_file(path) as scratch, scratch.open("wb") as file:
        scratch.chmod(0o600)
        yield file
        file.flush()
        os.fsync(file.fileno())


def _load(folder: Path) -> Entry | None:
    """None if the entry is missing, damaged or from another recipe.

    If its file has been touched since it was written, every image is checked, and otherwise a few.
    """
    with contextlib.suppress(OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
        with (folder / "index.npz").open("rb") as file:
            index = dict(np.load(file))
        path, traits = folder / str(index["pixels"]), index["traits"]
        pixels = mapped(path, tuple(index["shape"].tolist()), str(index["dtype"]))
        is_untouched = str(stamp(path.name, path.stat())) == index["stamp"]
        rows = evenly_spaced(len(traits), SPOT_CHECKS) if is_untouched else slice(None)
        if index["recipe"] == RECIPE and (image_stats(pixels.array[rows]) == traits[rows]).all():
            return Entry(pixels, index)
    return None


def _drop_all_but(entry: Entry | None, folder: Path) -> None:
    """Remove superseded pixels, and those of a build that was killed."""
    for path in folder.glob("*.pixels*"):
        if entry is None or path != entry.pixels.file:
            with contextlib.suppress(OSError):  # Windows keeps a file that a run has mapped.
                path.unlink()


def _store(folder: Path, version: str, build: Build, earlier: Entry | None) -> Entry:
    path = folder / f"{secrets.token_hex(8)}.pixels"
    with _private_file(path) as file:
        facts = build(file, earlier)
    pixels = mapped(path, tuple(np.ravel(facts["shape"]).tolist()), str(facts["dtype"]))
    traits = image_stats(pixels.array)
    if pixels.array.shape[1] == 3 and not traits["colour"].any():
        path = path.with_stem(f"{path.stem}-grey")
        with _private_file(path) as file:
            file.writelines(piece[:, :1].tobytes() for piece in pieces(pixels.array))
        pixels = mapped(path, pixels.array[:, :1].shape, "uint8")

    counts = np.ravel(facts.get("counts", len(traits)))
    files = np.arange(len(counts)).repeat(counts)
    facts |= {"recipe": RECIPE, "version": version, "shape": pixels.array.shape, "traits": traits}
    facts |= {"pixels": path.name, "stamp": str(stamp(path.name, path.stat()))}
    facts["groups"] = group_keys(pixels.array, traits["luma_digest"], files)
    index: dict[str, Any] = {key: np.asarray(value) for key, value in facts.items()}
    with _private_file(folder / "index.npz") as file:
        np.savez(file, **index)
    return Entry(pixels, index)
