"""One file: its images, or why it has none."""

import contextlib
import errno
import functools
import importlib
import io
import logging
import math
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np
from PIL import Image, PngImagePlugin

from revgen.data import frames
from revgen.data.array_frames import Planes, UnfitError, upright
from revgen.data.frames import MAX_PIXELS, TOO_LARGE, Frame
from revgen.data.spec import OWN_SIZE, Header, ImageSpec
from revgen.errors import RevgenError

LARGE_PIXELS = 2**24
"""Images above this are prepared one at a time, to bound the memory in use."""
DRAFT_MARGIN = 1.5
"""JPEG decodes faster when reduced. It is left this much larger than needed, for the filter."""
UNUSED_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
"""Pillow recognises these, but decodes them only through other programs, if at all."""
PASSING_ERRORS = {errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ESTALE}
"""These say nothing about the file, so the cache must not remember it as broken."""
TIFF_MARKS, JPEG_MARK, JPEG_END = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), b"\xff\xd8", b"\xff\xd9"

ARCHIVE = "an archive that cannot be read in place; extract it"
ARRAYS = "a file of arrays; save the images as one .npy file, and give its path"
INSTRUMENT = "an instrument's own format; export it as TIFF"
HEIC = "HEIC; run `pip install pillow-heif`, or export it as JPEG"
RAW = "camera raw; export it as JPEG"
HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1")
CURES = {
    suffix: cure
    for cure, suffixes in {
        ARCHIVE: ".7z .bz2 .gz .parquet .rar .tar .tgz .xz .zip .zst",
        ARRAYS: ".arrow .fit .grb .grib .grib2 .h5 .hdf .hdf5 .lmdb .mat .mdb .nc .nc4 .npy .npz "
        ".tfrecord .tfrecords",
        HEIC: ".heic .heif .hif",
        RAW: ".arw .cr2 .cr3 .dng .nef .orf .pef .raf .rw2",
        INSTRUMENT: ".czi .dcm .lif .mrc .nd2 .nii .nrrd",
        "a format that revgen does not decode; export it as PNG": ".eps .exr .hdr .jxl .svg",
    }.items()
    for suffix in suffixes.split()
}

T = TypeVar("T")
_one_at_a_time = threading.Lock()


class File(NamedTuple):
    """A file in a folder, a member of an archive, or a row of a table.

    Attributes:
        name: Its path from the top of the set, joined by "/".
        content: Its place or its bytes. A member gives a function that reads them, which must be
            called before the next member is asked for.
        length: Of its bytes.
        label: The one in its row.
        stamp: A hash that any edit changes, or 0 if it has none.
        is_row: Whether it is a row, and so is meant to be an image whatever its name.
    """

    name: str
    content: Path | bytes | Callable[[], bytes]
    length: int
    label: Any = None
    stamp: int = 0
    is_row: bool = False

    @property
    def suffix(self) -> str:
        """The ending of its name, in lower case."""
        return PurePosixPath(self.name).suffix.lower()

    def loaded(self) -> "File":
        """The same file, which can now be opened at any time and on any thread."""
        return self._replace(content=self.content()) if callable(self.content) else self

    def open(self) -> BinaryIO:
        """Its bytes, to read."""
        content: Any = self.loaded().content
        return content.open("rb") if isinstance(content, Path) else io.BytesIO(content)


class Decoded(NamedTuple):
    """A file's prepared images, its own size, and whether it has another type than the set."""

    images: list[np.ndarray]
    size: tuple[int, ...]
    converted: bool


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
def decoder_settings(long_text: bool) -> Iterator[None]:
    """Let a PNG hold the long text that generators write, and hush remarks that name no file."""
    limit, log = PngImagePlugin.MAX_TEXT_CHUNK, logging.getLogger("tifffile")
    level = log.level
    try:
        PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY if long_text else limit
        log.setLevel(logging.CRITICAL)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")
            yield
    finally:
        PngImagePlugin.MAX_TEXT_CHUNK = limit
        log.setLevel(level)


def headers(file: File, channels: int | None = None) -> Counter[Header]:
    """What the file's images are like, if it can be read. So many `channels` are expected."""
    found = _read(file, lambda found: Counter(map(frames.header, found)), True, channels)
    return Counter() if isinstance(found, str) else found


def decode(file: File, spec: ImageSpec, format_1: bool = False) -> Decoded | str:
    """The file's images in this form, or else the cause. That is empty if it is plainly no image.

    `format_1` is as in `Request`.
    """

    def prepare(found: Iterator[Frame]) -> Decoded:
        images, dtypes, size = [], set(), (0, 0)
        for frame in found:
            size = frames.size_of(frame)
            if isinstance(frame, Image.Image) and spec.size != OWN_SIZE and spec.fit != "tiles":
                frame.draft(None, (math.ceil(DRAFT_MARGIN * max(spec.size)),) * 2)
            is_large = (
                math.prod(frame.size if isinstance(frame, Image.Image) else size) > LARGE_PIXELS
            )
            with _one_at_a_time if is_large else contextlib.nullcontext():
                image = frames.prepare(frame, spec)
                images += frames.tiles(image, spec.size) if spec.fit == "tiles" else [image]
                dtypes.add(frames.dtype_of(frame))
        return Decoded(images, size, dtypes != {spec.dtype})

    decoded = _read(file, prepare, False, spec.channels, format_1)
    if isinstance(decoded, str) and "truncated" in decoded and not format_1:
        with file.open() as opened:
            content = opened.read()
        if content.startswith(JPEG_MARK):
            # If only the end marker is missing, nothing that is put before it changes a pixel.
            ends = (content + filler + JPEG_END for filler in (b"", b"\x55" * 64))
            one, other = (_read(file._replace(content=end), prepare) for end in ends)
            if isinstance(one, Decoded) and np.array_equal(one[0], other[0]):
                return one
    return decoded


def picture(file: File) -> Image.Image | None:
    """The file's first image at its full size, if that is a picture and is not very large."""

    def first(found: Iterator[Frame]) -> Image.Image | None:
        frame = next(found)
        is_small = isinstance(frame, Image.Image) and math.prod(frame.size) <= LARGE_PIXELS
        return frames.upright_copy(frame) if is_small else None

    found = _read(file, first, blank=True)
    return None if isinstance(found, str) else found


def _read(
    file: File,
    use: Callable[[Iterator[Frame]], T],
    blank: bool = False,
    channels: int | None = None,
    by_pillow: bool = False,
) -> T | str:
    """What `use` makes of the file's images, or the cause of its failure."""
    if CURES.get(file.suffix) == RAW:
        return RAW  # The thumbnail inside would be taken for the photo.
    head = None
    try:
        with file.open() as opened:
            head = opened.read(12)
            opened.seek(0)
            with contextlib.closing(_frames(opened, head, blank, channels, by_pillow)) as found:
                return use(found)
    except Image.DecompressionBombError:
        return TOO_LARGE
    except MemoryError as error:
        raise RevgenError(
            f"There is too little memory to read {file.name}. Save it smaller."
        ) from error
    except Exception as error:  # Decoders raise many kinds on damaged files.
        if isinstance(error, OSError) and error.errno in PASSING_ERRORS:
            raise RevgenError(f"Cannot read {file.name}: {error.strerror}. Try again.") from error
        return _cause(file, head, error)


def _frames(
    opened: BinaryIO, head: bytes, blank: bool, channels: int | None, by_pillow: bool
) -> Generator[Frame, None, None]:
    if head[:4] in TIFF_MARKS and not by_pillow:
        from revgen.data import tiff  # tifffile takes a tenth of a second to import.

        found = tiff.pages(opened, blank, channels)
    else:
        found = _first_frame(opened, by_pillow)
    with contextlib.closing(found):
        for frame in found:
            if isinstance(frame, Image.Image) and math.prod(frame.size) > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield frame


def _first_frame(opened: BinaryIO, by_pillow: bool) -> Generator[Frame, None, None]:
    with Image.open(opened, formats=formats()) as found:
        is_deep = found.format == "PNG" and found.tile[0].args in ("RGB;16B", "RGBA;16B", "LA;16B")
        if by_pillow or not is_deep or math.prod(found.size) > MAX_PIXELS:
            yield found
            return
        import imagecodecs  # Pillow would keep only the upper 8 bits.

        opened.seek(0)
        x = upright(imagecodecs.png_decode(opened.read()), frames.orientation(found))
        yield Planes(x, alpha=x.shape[2] != 3)


def _cause(file: File, head: bytes | None, error: Exception) -> str:
    claims = file.is_row or file.suffix in CURES or file.suffix in image_suffixes()
    if head is None:
        return f"cannot be read: {getattr(error, 'strerror', error)}" if claims else ""
    if isinstance(error, UnfitError):
        return str(error)
    if head[4:] in HEIC_BRANDS and "HEIF" not in formats():
        return HEIC
    if not claims:
        return ""
    if not head:
        return "an empty file"
    if not isinstance(error, Image.UnidentifiedImageError):
        return f"cannot be decoded: {error}"
    cure = CURES.get(file.suffix)
    return cure if cure and (cure != HEIC or "HEIF" not in formats()) else "broken, or not an image"
