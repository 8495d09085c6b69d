"""Where results go. Earlier results are never replaced, and files appear whole or not at all."""

import contextlib
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from revgen.errors import RevgenError

PathLike = str | os.PathLike[str]


def unused_folder(out: PathLike | None, default_parent: str = ".") -> Path:
    """`out` if it is absent or empty, or by default a new name. Nothing is created yet."""
    if out is None:
        return Path(default_parent, time.strftime("%Y-%m-%d_%H-%M-%S_") + secrets.token_hex(2))
    folder = Path(out).expanduser()
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise RevgenError(f"Cannot write to {folder}: {existing} is a file. Name a new folder.")
    if existing == folder and any(folder.iterdir()):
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
    """A scratch path to write, which becomes `path` in one move if all goes well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.partial")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def command_line(program: str, *arguments: str) -> str:
    """A command for the user to paste, which works even if this environment is not activated."""
    beside_python = shutil.which(program, path=Path(sys.executable).parent)
    if beside_python and beside_python != shutil.which(program):
        program = beside_python
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)([program, *arguments])
