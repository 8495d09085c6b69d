"""One file of a folder: its pixels, or why it has none."""

import contextlib
import errno
import functools
import importlib
import math
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from revgen.data.pictures import is_deep, prepare
from revgen.errors import RevgenError

MAX_PIXELS = 120_000_000
LARGE_PIXELS = 2**24
"""Pictures above this are decoded one at a time, to bound the memory in use."""
DRAFT_MARGIN = 1.5
"""JPEG decodes faster when reduced. It is left this much larger than needed, for the filter."""
UNUSED_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
"""Pillow recognises these, but decodes them only through other programs, if at all."""
PASSING_ERRORS = {errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ESTALE}
"""These say nothing about the file, so the cache must not remember it as broken."""

TOO_LARGE = f"more than the limit of {MAX_PIXELS:,} pixels; save it smaller"
ARCHIVE = "an archive; extract it first"
HEIC = "HEIC; run `pip install pillow-heif`, or export it as JPEG"
RAW = "camera raw; export it as JPEG"
HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1")
CURES = {
    suffix: cure
    for cure, suffixes in {
        ARCHIVE: ".7z .bz2 .gz .rar .tar .tgz .xz .zip .zst",
        HEIC: ".heic .heif .hif",
        RAW: ".arw .cr2 .cr3 .dng .nef .orf .pef .raf .rw2",
        "a format that Pillow does not decode; export it as PNG": ".dcm .eps .exr .hdr .jxl .svg",
        "damaged, or a kind of TIFF that Pillow does not read, such as float colour; "
        "save it with 8 or 16 bits": ".tif .tiff",
    }.items()
    for suffix in suffixes.split()
}

_one_at_a_time = threading.Lock()


class Unreadable(Exception):
    """A file gives no picture. The message is the cause, and empty if it never claimed to."""


class Decoded(NamedTuple):
    """uint8 (3, H, W), and the file's greatest value if it has more than 8 bits, or else -1."""

    pixels: np.ndarray
    peak: int


@functools.cache
def formats() -> tuple[str, ...]:
    """The formats that are read, the commonest first. HEIC is one if pillow-heif is installed."""
    Image.init()
    with contextlib.suppress(ImportError):
        importlib.import_module("pillow_heif").register_heif_opener()
    names = [name for name in Image.ID if name not in UNUSED_FORMATS]
    return tuple(sorted(names, key=lambda name: name not in ("JPEG", "PNG")))


@functools.cache
def image_suffixes() -> tuple[str, ...]:
    """The endings by which a file claims to be an image."""
    known = formats()
    return tuple(end for end, name in Image.registered_extensions().items() if name in known)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """The picture in a file, not yet decoded. A failure in the block also raises Unreadable."""
    if CURES.get(path.suffix.lower()) == RAW:
        raise Unreadable(RAW)  # Pillow would take the thumbnail inside for the photo.
    picture = None
    try:
        with Image.open(path, formats=formats()) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield picture
    except Image.DecompressionBombError as error:
        raise Unreadable(TOO_LARGE) from error
    except MemoryError as error:
        raise RevgenError(f"There is too little memory to read {path}. Save it smaller.") from error
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files.
        if isinstance(error, OSError) and error.errno in PASSING_ERRORS:
            raise RevgenError(f"Cannot read {path}: {error.strerror}. Try again.") from error
        cause = _why_unopened(path) if picture is None else f"cannot be decoded: {error}"
        raise Unreadable(cause) from error


def decode(path: Path, size: tuple[int, int], white: int) -> Decoded | str:
    """The file's first frame, as `prepare` gives it, or the message of Unreadable."""
    try:
        with opened(path) as picture:
            picture.draft(None, (math.ceil(DRAFT_MARGIN * max(size)),) * 2)
            is_large = picture.width * picture.height > LARGE_PIXELS
            with _one_at_a_time if is_large else contextlib.nullcontext():
                pixels = prepare(picture, size, white)
                return Decoded(pixels, int(np.asarray(picture).max()) if is_deep(picture) else -1)
    except Unreadable as error:
        return str(error)


def upright_size(path: Path) -> tuple[int, int] | None:
    """(height, width) from the file's header, or None if it has no picture."""
    with contextlib.suppress(Unreadable), opened(path) as picture:
        # TIFF's size is upright already.
        is_sideways = picture.format != "TIFF" and _orientation(picture) in (5, 6, 7, 8)
        return picture.size if is_sideways else picture.size[::-1]
    return None


def _orientation(picture: Image.Image) -> int | None:
    with contextlib.suppress(Exception):  # as in `turn_upright`
        # PNG's own method would decode the whole file.
        return Image.Image.getexif(picture).get(ExifTags.Base.Orientation)
    return None


def _why_unopened(path: Path) -> str:
    suffix = path.suffix.lower()
    claims = suffix in CURES or suffix in image_suffixes()
    try:
        with path.open("rb") as file:
            head = file.read(12)
    except OSError as error:
        return f"cannot be read: {error.strerror}" if claims else ""
    if head[4:] in HEIC_BRANDS and "HEIF" not in formats():
        return HEIC
    if not claims:
        return ""
    if not head:
        return "an empty file"
    cure = CURES.get(suffix)
    return (
        cure if cure and not (cure == HEIC and "HEIF" in formats()) else "broken, or not an image"
    )
