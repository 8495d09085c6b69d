"""Reading TIFF files with tifffile, which keeps every page, all bands and the full bit depth."""

import itertools
import re
from collections.abc import Generator, Iterator
from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from revgen.data.array_frames import ArrayFrame, UnusableImageError, upright
from revgen.data.frames import MAX_PIXELS, Frame, as_picture

IN_MEMORY_BYTES = 2**27
"""A larger stack is memory-mapped from its file, or from a temporary file if it is compressed."""
MAX_UNMARKED_BANDS = 15
GDAL_NODATA = 42113
THUMBNAIL_OR_MASK = 0b101


def pages(file: BinaryIO, headers_only: bool, channels: int | None) -> Generator[Frame, None, None]:
    """Yield every image in the file, except thumbnails and masks.

    Args:
        headers_only: Only shapes and dtypes are needed, so arrays may be zeros and not decoded.
        channels: The expected number of channels, for an array whose axes are unnamed.
    """
    with tifffile.TiffFile(file) as tiff:
        # The metadata of a multi-file OME set lists the pages of all its files, so it is ignored.
        is_single_file = len(set(re.findall(r'FileName="(.*?)"', tiff.ome_metadata or ""))) < 2
    file.seek(0)
    with tifffile.TiffFile(file, is_ome=None if is_single_file else False) as tiff:
        for stack in tiff.series:
            if stack.keyframe.subfiletype & THUMBNAIL_OR_MASK:
                continue
            if stack.keyframe.imagelength * stack.keyframe.imagewidth > MAX_PIXELS:
                raise Image.DecompressionBombError
            if _needs_pillow(stack):
                with Image.open(file, formats=["TIFF"]) as picture:
                    for page in stack:
                        picture.seek(page.index)
                        yield picture
            else:
                yield from _frames(stack, _axes(stack, channels), headers_only)


def _needs_pillow(stack: Any) -> bool:
    """Whether the values are palette indices, CMYK or the like, which Pillow turns into RGB."""
    page = stack.keyframe
    is_jpeg = (page.photometric, page.compression) == (PHOTOMETRIC.YCBCR, COMPRESSION.JPEG)
    is_plain = is_jpeg or page.photometric <= PHOTOMETRIC.RGB
    is_premultiplied = page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,)
    is_unusual = not is_plain or is_premultiplied or 1 < page.bitspersample < 8
    return is_unusual and page.bitspersample <= 8 and "C" not in stack.axes


def _axes(stack: Any, channels: int | None) -> str:
    """Name a stack's axes, guessing if `tifffile.imwrite` saved one image with bands as pages."""
    if stack.kind != "shaped" or stack.axes != "QYX":
        return stack.axes
    first, middle, last = stack.shape
    if channels not in (1, 3) and channels in (first, last):
        return "CYX" if channels == first else "YXS"
    return "YXS" if last <= MAX_UNMARKED_BANDS and 2 * last < min(first, middle) else "QYX"


def _frames(stack: Any, axes: str, headers_only: bool) -> Iterator[Frame]:
    page = stack.keyframe
    # tifffile marks the fourth band of any array as alpha, so that mark is ignored in its files.
    alpha = page.extrasamples == (EXTRASAMPLE.UNASSALPHA,) and stack.kind != "shaped"
    alpha = alpha and stack.dtype in (np.uint8, np.uint16)
    if headers_only and not alpha:
        array = np.broadcast_to(np.zeros((), stack.dtype), stack.shape)
    else:
        out = "memmap" if stack.nbytes > IN_MEMORY_BYTES else None
        array = stack.asarray(out=out, maxworkers=1)
    last = [axes.index(axis) for axis in "YXCS" if axis in axes]
    array = np.moveaxis(array, last, range(-len(last), 0))
    missing = float(page.tags.valueof(GDAL_NODATA, "0").replace(",", ".") or 0)
    for index in itertools.product(*map(range, array.shape[: -len(last)])):
        x = np.asarray(array[index])
        x = x.reshape(*x.shape[:2], -1)
        if missing and (x == missing).all(2).any():
            raise UnusableImageError(
                f"it holds its no-data value, {missing:g}; fill those pixels in"
            )
        if page.photometric == PHOTOMETRIC.MINISWHITE and x.dtype.kind in "bu":
            x = x ^ x.dtype.type(2**page.bitspersample - 1)
        x = x * np.uint8(255) if x.dtype == bool else x
        frame = ArrayFrame(upright(x, page.tags.valueof("Orientation")), alpha)
        if page.iccprofile and (picture := as_picture(frame)):
            picture.info["icc_profile"] = page.iccprofile
            yield picture
        else:
            yield frame
