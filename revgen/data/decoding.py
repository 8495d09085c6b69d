"""Decoding one file into images, or explaining why it has to be skipped."""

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
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

from revgen.data import frames
from revgen.data.array_frames import ArrayFrame, UnusableImageError, upright
from revgen.data.frames import MAX_PIXELS, TOO_LARGE, Frame
from revgen.data.spec import OWN_SIZE, Header, ImageSpec
from revgen.errors import RevgenError

LARGE_PIXELS = 2**24
"""Images with more pixels than this are prepared one at a time, to limit peak memory."""
DRAFT_MARGIN = 1.5
"""JPEG decodes faster at reduced size. This margin over the target is left for the resampling."""
UNUSED_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
"""Pillow recognises these formats, but needs an external program to decode them, or cannot."""
TRANSIENT_ERRORS = {errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ESTALE}
"""These errors are not the file's fault, so they abort the read and are never cached as a skip."""
TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
JPEG_MAGIC, JPEG_END = b"\xff\xd8", b"\xff\xd9"
PNG_16_BIT_COLOUR = ("RGB;16B", "RGBA;16B", "LA;16B")

ARCHIVE = "an archive that cannot be read in place; extract it"
ARRAYS = "a file of arrays; save the images as one .npy file, and give its path"
INSTRUMENT = "an instrument's own format; export it as TIFF"
HEIC = "HEIC; run `pip install pillow-heif`, or export it as JPEG"
RAW = "camera raw; export it as JPEG"
HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1")
ADVICE = {
    suffix: advice
    for advice, suffixes in {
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
"""What to tell the user about a file that cannot be decoded, by its suffix."""

_one_at_a_time = threading.Lock()


class File(NamedTuple):
    """A file in a folder, a member of an archive, or a row of a table.

    Attributes:
        name: Its path relative to the source, with "/" as the separator.
        content: Its path or its bytes. For an archive member it is a function that reads the bytes,
            which must be called before the next member is requested.
        length: Its size in bytes.
        label: The label in its row, if it comes from a table.
        stamp: A hash that changes when the file is edited, or 0 if there is none.
        is_row: Whether it comes from a table, and so should be an image whatever its name.
    """

    name: str
    content: Path | bytes | Callable[[], bytes]
    length: int
    label: Any = None
    stamp: int = 0
    is_row: bool = False

    @property
    def suffix(self) -> str:
        """The file's extension, in lower case."""
        return PurePosixPath(self.name).suffix.lower()

    def loaded(self) -> "File":
        """Read an archive member now, so that it can be opened later and on any thread."""
        return self._replace(content=self.content()) if callable(self.content) else self

    def open(self) -> BinaryIO:
        """Open the content for reading."""
        content: Any = self.loaded().content
        return content.open("rb") if isinstance(content, Path) else io.BytesIO(content)


class Decoded(NamedTuple):
    """A file's prepared images, their original size, and whether their dtype was converted."""

    images: list[np.ndarray]
    size: tuple[int, ...]
    converted: bool


@functools.cache
def formats() -> tuple[str, ...]:
    """List the Pillow formats to try, commonest first. HEIC needs pillow-heif to be installed."""
    Image.init()
    with contextlib.suppress(ImportError):
        importlib.import_module("pillow_heif").register_heif_opener()
    names = [name for name in Image.ID if name not in UNUSED_FORMATS]
    return tuple(sorted(names, key=lambda name: name not in ("JPEG", "PNG")))


@functools.cache
def image_suffixes() -> tuple[str, ...]:
    """List the file extensions of those formats."""
    known = formats()
    return tuple(end for end, name in Image.registered_extensions().items() if name in known)


@contextlib.contextmanager
def decoder_settings(long_text: bool) -> Iterator[None]:
    """Silence the decoders' warnings, which do not name their file, for the duration of a read.

    `long_text` lifts Pillow's limit on PNG text chunks, which image generators often exceed.
    """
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
    """Count the headers of a file's images. The result is empty if the file cannot be read.

    `channels` is the expected number of channels, which settles the axes of an ambiguous TIFF.
    """
    found = _read(file, lambda found: Counter(map(frames.header, found)), True, channels)
    return Counter() if isinstance(found, str) else found


def decode(file: File, spec: ImageSpec, format_1: bool = False) -> Decoded | str:
    """Decode a file's images and convert them to `spec`. `format_1` is explained in `Request`.

    Returns:
        The images, or else the reason for skipping the file. The reason is "" for a file that is
            clearly not an image, such as a caption, and so is not worth reporting.
    """

    def prepare(found: Iterator[Frame]) -> Decoded:
        images, dtypes, size = [], set(), (0, 0)
        for frame in found:
            size = frames.size_of(frame)
            if isinstance(frame, Image.Image) and spec.size != OWN_SIZE and spec.fit != "tiles":
                frame.draft(None, (math.ceil(DRAFT_MARGIN * max(spec.size)),) * 2)
            pixels = math.prod(frame.size if isinstance(frame, Image.Image) else size)
            with _one_at_a_time if pixels > LARGE_PIXELS else contextlib.nullcontext():
                image = frames.prepare(frame, spec)
                images += frames.tiles(image, spec.size) if spec.fit == "tiles" else [image]
                dtypes.add(frames.dtype_of(frame))
        return Decoded(images, size, dtypes != {spec.dtype})

    decoded = _read(file, prepare, False, spec.channels, format_1)
    if isinstance(decoded, str) and "truncated" in decoded and not format_1:
        with file.open() as opened:
            content = opened.read()
        if content.startswith(JPEG_MAGIC):
            # Accept a JPEG that lacks only its end marker. In that case, inserting junk before a
            # new marker changes no pixel.
            ends = (content + filler + JPEG_END for filler in (b"", b"\x55" * 64))
            one, other = (_read(file._replace(content=end), prepare) for end in ends)
            if isinstance(one, Decoded) and np.array_equal(one[0], other[0]):
                return one
    return decoded


def picture(file: File) -> Image.Image | None:
    """Return a file's first image at full size, or None unless it is a picture of moderate size."""

    def first(found: Iterator[Frame]) -> Image.Image | None:
        frame = next(found)
        is_small = isinstance(frame, Image.Image) and math.prod(frame.size) <= LARGE_PIXELS
        return frames.upright_copy(frame) if is_small else None

    found = _read(file, first, headers_only=True)
    return None if isinstance(found, str) else found


def _read[T](
    file: File,
    use: Callable[[Iterator[Frame]], T],
    headers_only: bool = False,
    channels: int | None = None,
    by_pillow: bool = False,
) -> T | str:
    """Call `use` on the file's frames. If that fails, return the reason for skipping the file."""
    if ADVICE.get(file.suffix) == RAW:
        return RAW  # Pillow would decode the embedded thumbnail instead of the photo.
    head = None
    try:
        with file.open() as opened:
            head = opened.read(12)
            opened.seek(0)
            with contextlib.closing(
                _frames(opened, head, headers_only, channels, by_pillow)
            ) as found:
                return use(found)
    except Image.DecompressionBombError:
        return TOO_LARGE
    except MemoryError as error:
        raise RevgenError(
            f"There is too little memory to read {file.name}. Save it smaller."
        ) from error
    except Exception as error:  # Decoders raise many kinds of exception on damaged files.
        if isinstance(error, OSError) and error.errno in TRANSIENT_ERRORS:
            raise RevgenError(f"Cannot read {file.name}: {error.strerror}. Try again.") from error
        return _skip_reason(file, head, error)


def _frames(
    opened: BinaryIO, head: bytes, headers_only: bool, channels: int | None, by_pillow: bool
) -> Generator[Frame, None, None]:
    if head[:4] in TIFF_MAGIC and not by_pillow:
        from revgen.data import tiff  # tifffile takes a tenth of a second to import.

        found = tiff.pages(opened, headers_only, channels)
    else:
        found = _first_frame(opened, by_pillow)
    with contextlib.closing(found):
        for frame in found:
            if isinstance(frame, Image.Image) and math.prod(frame.size) > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield frame


def _first_frame(opened: BinaryIO, by_pillow: bool) -> Generator[Frame, None, None]:
    """Yield the one image of a file that Pillow opens. An animation gives its first frame."""
    with Image.open(opened, formats=formats()) as found:
        is_16_bit_colour = found.format == "PNG" and found.tile[0].args in PNG_16_BIT_COLOUR
        if by_pillow or not is_16_bit_colour or math.prod(found.size) > MAX_PIXELS:
            yield found
            return
        import imagecodecs  # Pillow would keep only the upper 8 bits.

        opened.seek(0)
        x = upright(imagecodecs.png_decode(opened.read()), frames.orientation(found))
        yield ArrayFrame(x, alpha=x.shape[2] != 3)


def _skip_reason(file: File, head: bytes | None, error: Exception) -> str:
    """Explain a failure. `head` is the file's first bytes, or None if it cannot be opened."""
    looks_like_data = file.is_row or file.suffix in ADVICE or file.suffix in image_suffixes()
    if head is None:
        return f"cannot be read: {getattr(error, 'strerror', error)}" if looks_like_data else ""
    if isinstance(error, UnusableImageError):
        return str(error)
    if head[4:] in HEIC_BRANDS and "HEIF" not in formats():
        return HEIC
    if not looks_like_data:
        return ""
    if not head:
        return "an empty file"
    if not isinstance(error, Image.UnidentifiedImageError):
        return f"cannot be decoded: {error}"
    advice = ADVICE.get(file.suffix, "")
    is_useful = advice and (advice != HEIC or "HEIF" not in formats())
    return advice if is_useful else "broken, or not an image"
