"""The images of a TIFF file: each page of a stack, with its bands and its depth."""

import itertools
from collections.abc import Generator, Iterator
from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageSequence

from revgen.data.frames import MAX_PIXELS, Frame
from revgen.data.planes import Planes, UnfitError, upright

IN_MEMORY_BYTES = 2**27
"""A larger stack is mapped from its file, or if it is compressed from a temporary one."""
MOST_UNMARKED_BANDS = 15
GDAL_NODATA = 42113
ALPHAS = (tifffile.EXTRASAMPLE.UNASSALPHA,), (tifffile.EXTRASAMPLE.ASSOCALPHA,)


def pages(file: BinaryIO, blank: bool) -> Generator[Frame, None, None]:
    """Every image but the thumbnails. With `blank`, arrays are not decoded, and hold zeros."""
    with tifffile.TiffFile(file) as tiff:
        stacks = [stack for stack in tiff.series if not stack.keyframe.is_reduced]
        if not all(map(_is_picture, stacks)):
            for stack in stacks:
                yield from _planes(stack, blank)
            return
    with Image.open(file, formats=["TIFF"]) as picture:  # Pillow knows palettes, inks and profiles.
        for page in ImageSequence.Iterator(picture):
            if not page.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1:
                yield page


def _is_picture(stack: Any) -> bool:
    """Whether these are pages of grey or colour, of at most 8 bits and with no other bands."""
    page = stack.keyframe
    is_plain = not page.extrasamples or page.extrasamples in ALPHAS
    is_paged = _axes(stack) == stack.axes and "C" not in stack.axes and not stack.is_truncated
    return stack.dtype in (np.uint8, bool) and is_plain and is_paged


def _axes(stack: Any) -> str:
    """`tifffile.imwrite` stores an array (H, W, C) with few channels as H narrow pages."""
    if stack.kind == "shaped" and stack.axes == "QYX":
        *sides, last = stack.shape
        return "YXS" if last <= MOST_UNMARKED_BANDS and 2 * last < min(sides) else "QYX"
    return stack.axes


def _planes(stack: Any, blank: bool) -> Iterator[Planes]:
    page, axes = stack.keyframe, _axes(stack)
    if page.imagelength * page.imagewidth > MAX_PIXELS:
        raise Image.DecompressionBombError
    if blank:
        whole = np.broadcast_to(np.zeros((), stack.dtype), stack.shape)
    else:
        whole = stack.asarray(out="memmap" if stack.nbytes > IN_MEMORY_BYTES else None)
    last = [axes.index(axis) for axis in "YXCS" if axis in axes]
    whole = np.moveaxis(whole, last, range(-len(last), 0))
    # tifffile marks the fourth band of any array as alpha, so in its files that says nothing.
    alpha = page.extrasamples == ALPHAS[0] and stack.dtype == np.uint16 and stack.kind != "shaped"
    missing = page.nodata if GDAL_NODATA in page.tags else 0
    for place in itertools.product(*map(range, whole.shape[: -len(last)])):
        x = np.asarray(whole[place])
        x = x.reshape(*x.shape[:2], -1)
        if missing and (x == missing).any():
            raise UnfitError(f"it holds its no-data value, {missing:g}; fill those pixels in")
        if x.dtype == bool:
            x = x * np.uint8(255)
        if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and x.dtype.kind == "u":
            x = 2**page.bitspersample - 1 - x
        yield Planes(upright(x, page.tags.valueof("Orientation")), alpha)
