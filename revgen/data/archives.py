"""Reading the members of zip and tar archives without extracting them.

A member's name is used only to label its image and never as a path, so an archive cannot cause a
file to be written.
"""

import functools
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from revgen.data.decoding import File
from revgen.data.listing import is_clutter, skip_note
from revgen.errors import RevgenError

MAX_MEMBER_BYTES = 2**30
MAX_PADDING_BYTES = 2**17
ZIP_UTF_8_FLAG = 0x800
READ_ERRORS = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError)

Member = tuple[str, int, Callable[[], bytes] | None]
"""(name, length in bytes, function that reads the content). The function is None for a link."""


def members(path: Path, prefix: str, skipped: list[str]) -> Iterator[File]:
    """Yield the files in an archive, with `prefix` put before each name.

    Links and oversized members are added to `skipped`. A damaged archive raises a RevgenError.
    """

    def guarded(action: Callable[[], Any]) -> Any:
        try:
            return action()
        # zipfile raises RuntimeError for an encrypted member or an unsupported compression method.
        except (*READ_ERRORS, RuntimeError) as error:
            reason = str(error).splitlines()[0].rstrip(":")
            raise RevgenError(
                f"Cannot read the archive {path} ({reason}). Copy it again, or extract it."
            ) from error

    entries = _zip(path) if path.suffix.lower() == ".zip" else _tar(path)
    while member := guarded(lambda: next(entries, None)):
        stored, length, read = member
        parts = [part for part in re.split(r"[/\\]", stored) if part.strip(".")]
        if not parts or any(map(is_clutter, parts)):
            continue
        name = prefix + "/".join(parts)
        if read is None:
            skipped.append(skip_note(name, "a link inside an archive; extract it"))
        elif length > MAX_MEMBER_BYTES:
            skipped.append(skip_note(name, "over 1 GB inside an archive; extract it"))
        else:
            yield File(name, functools.partial(guarded, read), length)


def _zip(path: Path) -> Iterator[Member]:
    with zipfile.ZipFile(path) as archive:
        for info in sorted(archive.infolist(), key=lambda info: info.filename):
            if not info.is_dir():
                yield _zip_name(info), info.file_size, functools.partial(archive.read, info)


def _zip_name(info: zipfile.ZipInfo) -> str:
    """Decode a name as UTF-8 if possible, since macOS and Linux write that without flagging it."""
    try:
        encoding = "utf-8" if info.flag_bits & ZIP_UTF_8_FLAG else "cp437"
        return info.filename.encode(encoding).decode()
    except UnicodeError:
        return info.filename


def _tar(path: Path) -> Iterator[Member]:
    """Yield members in stored order, since a compressed archive can only be read sequentially."""
    archive: Any
    with tarfile.open(path) as archive:
        while info := archive.next():
            archive.members.clear()  # tarfile would keep every member's header in memory.
            if info.isfile():
                yield info.name, info.size, archive.extractfile(info).read
            elif not info.isdir():
                yield info.name, 0, None
        # tarfile treats a truncated or damaged header as the end of the archive, so check that
        # what follows is the real end: a full block of zeros, then only padding.
        is_complete = archive.fileobj.tell() - archive.offset == tarfile.BLOCKSIZE
        rest = archive.fileobj.read(MAX_PADDING_BYTES)
        if not is_complete or len(rest) == MAX_PADDING_BYTES or rest.strip(b"\0"):
            raise tarfile.ReadError("it is truncated or damaged")
