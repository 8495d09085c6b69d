"""Output folders, locks and atomic writes. Earlier results are never overwritten."""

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
    """Return the path with `~` expanded. `Path.expanduser` would fail on a name like ~draft."""
    return Path(os.path.expanduser(path))


def cache_folder(cache: PathLike | None = None) -> Path:
    """Return `cache` as an absolute path, or by default revgen's folder in the user's cache."""
    if cache is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "revgen")
    return as_path(cache).resolve()


def nearest_existing(path: Path) -> Path:
    """The path if it exists, or else the nearest of its parents that does."""
    return next(place for place in (path, *path.absolute().parents) if place.exists())


def unused_folder(out: PathLike | None, default_parent: str = ".") -> Path:
    """Check that `out` is new or empty and can be written, or without it choose a new name.

    Nothing is created or locked. The leftovers of an interrupted write count as empty.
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

    The operating system's lock is used, which is released if the process dies. On a file system
    without such locks, a marker file is used instead.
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
    """Check that a `locked` folder holds no results, and clear an interrupted write from it."""
    unused_folder(folder)
    _clear(folder)


@contextlib.contextmanager
def whole_folder(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder, and on success move its contents into the new or empty `folder`.

    Only one writer gets the folder, and a writer that fails or is killed leaves it usable. The
    scratch folder is inside it, because `folder` may be a mount or the working directory.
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
    """Yield a scratch path for a file or a new folder, and on success rename it to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.partial")
    _remove(scratch)  # A killed process may have left one.
    try:
        yield scratch
        scratch.replace(path)
    finally:
        _remove(scratch)


def write_whole(path: Path, content: bytes) -> None:
    """Write a file atomically. Even a power cut leaves either the old contents or the new."""
    with whole_file(path) as scratch, scratch.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_json(path: Path, value: object) -> None:
    """Write a JSON file atomically."""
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
