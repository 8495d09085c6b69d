"""Where results go. Earlier results are never replaced, and files appear whole or not at all."""

import contextlib
import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from revgen.errors import RevgenError

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """The path with `~` expanded. Path's own method fails on a name like ~draft."""
    return Path(os.path.expanduser(path))


def cache_folder(cache: PathLike | None = None) -> Path:
    """`cache`, or by default revgen's folder in the user's cache."""
    if cache is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "revgen")
    return as_path(cache).resolve()


def unused_folder(
    out: PathLike | None, default_parent: str = ".", ignored: Collection[str] = ()
) -> Path:
    """`out` if it holds nothing but `ignored` names, or by default a new name. Nothing is made."""
    if out is None:
        return Path(default_parent, time.strftime("%Y-%m-%d_%H-%M-%S_") + secrets.token_hex(2))
    folder = as_path(out)
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise RevgenError(f"Cannot write to {folder}: {existing} is a file. Name a new folder.")
    if existing == folder and any(path.name not in ignored for path in folder.iterdir()):
        raise RevgenError(
            f"{folder} is not empty, and revgen overwrites nothing. Name a new or empty folder."
        )
    if not os.access(existing, os.W_OK):
        raise RevgenError(
            f"Cannot write to {folder}: {existing} is read-only. Name another folder."
        )
    return folder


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


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
