"""Where results go. Earlier results are never replaced, and files appear whole or not at all."""

import contextlib
import errno
import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from revgen.errors import RevgenError

PathLike = str | os.PathLike[str]

LOCK, MARKER = ".lock", ".lock.marker"
SCRATCH, MOVING = ".folder.partial", ".moving.partial"


def as_path(path: PathLike) -> Path:
    """The path with `~` expanded. Path's own method fails on a name like ~draft."""
    return Path(os.path.expanduser(path))


def cache_folder(cache: PathLike | None = None) -> Path:
    """`cache`, or by default revgen's folder in the user's cache."""
    if cache is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "revgen")
    return as_path(cache).resolve()


def nearest_existing(path: Path) -> Path:
    """The path if it exists, or else the nearest of its parents that does."""
    return next(place for place in (path, *path.absolute().parents) if place.exists())


def unused_folder(out: PathLike | None, default_parent: str = ".") -> Path:
    """`out` if it holds no results, or by default a new name. Nothing is made or claimed.

    What an unfinished write has left does not count as results.
    """
    if out is None:
        return Path(default_parent, time.strftime("%Y-%m-%d_%H-%M-%S_") + secrets.token_hex(2))
    folder = as_path(out)
    existing = nearest_existing(folder)
    if not existing.is_dir():
        raise RevgenError(f"Cannot write to {folder}: {existing} is a file. Name a new folder.")
    if existing == folder and _results(folder):
        raise RevgenError(
            f"{folder} is not empty, and revgen overwrites nothing. Name a new or empty folder."
        )
    if not os.access(existing, os.W_OK):
        raise RevgenError(
            f"Cannot write to {folder}: {existing} is read-only. Name another folder."
        )
    return folder


def locked(folder: Path, seconds: float = 0, doing: str = "writing") -> filelock.AcquireReturnProxy:
    """Keep other writers out of a folder, until the end of a `with` block.

    The lock is the system's own, which ends with its process, or if it has none, a marker file.
    """
    folder.mkdir(parents=True, exist_ok=True)
    try:
        try:
            return filelock.FileLock(folder / LOCK).acquire(timeout=seconds)
        except (OSError, NotImplementedError) as error:
            if isinstance(error, OSError) and error.errno not in (errno.ENOLCK, errno.ENOTSUP):
                raise
        return filelock.SoftFileLock(folder / MARKER).acquire(timeout=seconds)
    except filelock.Timeout as error:
        raise RevgenError(
            f"Another process is {doing} in {folder}. Stop it first, or name another folder. If "
            "none is, on any machine, a killed one has left its lock on a file system that cannot "
            f"release it. Remove it: {command_line('rm', str(Path(error.lock_file).absolute()))}"
        ) from None


def claim(folder: Path) -> None:
    """Refuse a `locked` folder that holds results, and clear what an unfinished write has left."""
    unused_folder(folder)
    _clear(folder)


@contextlib.contextmanager
def whole_folder(folder: Path) -> Iterator[Path]:
    """A scratch folder. If all goes well, its contents become those of a new or empty `folder`.

    Of several writers only one gets the folder, and one that fails or is killed leaves it free.
    The scratch folder lies inside, because `folder` may be a mount or the working directory.
    """
    is_new = not unused_folder(folder).exists()
    try:
        with locked(folder):
            claim(folder)
            try:
                (scratch := folder / SCRATCH).mkdir()
                yield scratch
                names = _names(scratch)
                write_whole(folder / MOVING, b"/".join(map(os.fsencode, names)))
                for name in names:
                    (scratch / name).rename(folder / name)
                (folder / MOVING).unlink()
            finally:
                _clear(folder)
                with contextlib.suppress(OSError):  # On Windows it goes when it is released.
                    (folder / LOCK).unlink()
    finally:
        if is_new:
            with contextlib.suppress(OSError):  # It stays unless it is empty.
                folder.rmdir()


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """A scratch path for a file or a new folder. If all goes well, one move makes it `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.partial")
    _remove(scratch)  # A killed process may have left one.
    try:
        yield scratch
        scratch.replace(path)
    finally:
        _remove(scratch)


def write_whole(path: Path, content: bytes) -> None:
    """Write or replace a file so that even a loss of power leaves the old one or the new."""
    with whole_file(path) as scratch, scratch.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_json(path: Path, value: object) -> None:
    """Write or replace a JSON file, whole."""
    write_whole(path, (json.dumps(value, indent=2) + "\n").encode())


def command_line(program: str, *arguments: str) -> str:
    """A command for the user to paste, which works even if this environment is not activated."""
    beside_python = shutil.which(program, path=Path(sys.executable).parent)
    if beside_python and beside_python != shutil.which(program):
        program = beside_python
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)([program, *arguments])


def _names(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir()}


def _moved(folder: Path) -> set[str]:
    """The names that an unfinished `whole_folder` has already moved into place."""
    try:
        return _names(folder) & set(os.fsdecode((folder / MOVING).read_bytes()).split("/"))
    except FileNotFoundError:
        return set()


def _results(folder: Path) -> set[str]:
    partial = {path.name for path in folder.glob(".*.partial")}
    return _names(folder) - {LOCK, MARKER, *partial, *_moved(folder)}


def _clear(folder: Path) -> None:
    for name in (*_moved(folder), SCRATCH, MOVING):
        _remove(folder / name)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
