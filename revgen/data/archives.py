"""The members of zip and tar archives, read in place. Their names only ever label the images."""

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
from revgen.data.listing import complaint, is_clutter
from revgen.errors import RevgenError

MAX_MEMBER_BYTES = 2**30
MOST_PADDING = 2**17
UTF_8_NAMES = 0x800
DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError)

Member = tuple[str, int, Callable[[], bytes] | None]
"""Its name, its length, and what reads it, unless it is a link."""


def members(path: Path, prefix: str, skipped: list[str]) -> Iterator[File]:
    """The files in an archive, named from `prefix`. Those that cannot be read go to `skipped`."""

    def guarded(action: Callable[[], Any]) -> Any:
        try:
            return action()
        except (*DAMAGE, RuntimeError) as error:  # The last is a password, or a rare method.
            reason = str(error).splitlines()[0].rstrip(":")
            raise RevgenError(
                f"Cannot read the archive {path} ({reason}). Copy it again, or extract it."
            ) from error

    found = _zip(path) if path.suffix.lower() == ".zip" else _tar(path)
    while member := guarded(lambda: next(found, None)):
        stored, length, read = member
        parts = [part for part in re.split(r"[/\\]", stored) if part.strip(".")]
        if not parts or any(map(is_clutter, parts)):
            continue
        name = prefix + "/".join(parts)
        if read is None:
            skipped.append(complaint(name, "a link inside an archive; extract it"))
        elif length > MAX_MEMBER_BYTES:
            skipped.append(complaint(name, "over 1 GB inside an archive; extract it"))
        else:
            yield File(name, functools.partial(guarded, read), length)


def _zip(path: Path) -> Iterator[Member]:
    with zipfile.ZipFile(path) as archive:
        for info in sorted(archive.infolist(), key=lambda info: info.filename):
            if not info.is_dir():
                yield _zip_name(info), info.file_size, functools.partial(archive.read, info)


def _zip_name(info: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 without saying so."""
    try:
        return info.filename.encode("utf-8" if info.flag_bits & UTF_8_NAMES else "cp437").decode()
    except UnicodeError:
        return info.filename


def _tar(path: Path) -> Iterator[Member]:
    """In the order of storage, since a compressed archive can only be read from its start."""
    archive: Any
    with tarfile.open(path) as archive:
        while info := archive.next():
            archive.members.clear()  # It would keep a record of every member.
            if info.isfile():
                yield info.name, info.size, archive.extractfile(info).read
            elif not info.isdir():
                yield info.name, 0, None
        # tarfile takes a header that is cut short, or damaged, for the end.
        is_whole = archive.fileobj.tell() - archive.offset == tarfile.BLOCKSIZE
        rest = archive.fileobj.read(MOST_PADDING)
        if not is_whole or len(rest) == MOST_PADDING or rest.strip(b"\0"):
            raise tarfile.ReadError("it lacks its end")
