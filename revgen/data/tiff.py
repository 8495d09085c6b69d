"""The images of a TIFF file: each page of a stack, with its bands and its depth."""

import itertools
import re
from collections.abc import Generator, Iterator
from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from revgen.data.array_frames import Planes, UnfitError, upright
from revgen.data.frames import MAX_PIXELS, Frame, as_picture

IN_MEMORY_BYTES = 2**27
"""A larger stack is mapped from its file, or if it is compressed from a temporary one."""
MOST_UNMARKED_BANDS = 15
GDAL_NODATA = 42113
THUMBNAIL_OR_MASK = 0b101


def pages(file: BinaryIO, blank: bool, channels: int | None) -> Generator[Frame, None, None]:
    """Every image but thumbnails and masks.

    Args:
        blank: Whether arrays may hold zeros, in place of being decoded.
        channels: How many are expected, for an array whose axes have no names.
    """
    with tifffile.TiffFile(file) as tiff:
        # The description of a set of OME files lists the pages of all of them.
        is_whole = len(set(re.findall(r'FileName="(.*?)"', tiff.ome_metadata or ""))) < 2
    file.seek(0)
    with tifffile.TiffFile(file, is_ome=None if is_whole else False) as tiff:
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
                yield from _frames(stack, _axes(stack, channels), blank)


def _needs_pillow(stack: Any) -> bool:
    """Whether the numbers are a palette's, inks or the like, which Pillow turns into colours."""
    page = stack.keyframe
    is_jpeg = (page.photometric, page.compression) == (PHOTOMETRIC.YCBCR, COMPRESSION.JPEG)
    is_plain = is_jpeg or page.photometric <= PHOTOMETRIC.RGB
    is_premultiplied = page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,)
    is_odd = not is_plain or is_premultiplied or 1 < page.bitspersample < 8
    return is_odd and page.bitspersample <= 8 and "C" not in stack.axes


def _axes(stack: Any, channels: int | None) -> str:
    """`tifffile.imwrite` stores any array of three axes as pages, also (H, W, C) and (C, H, W)."""
    if stack.kind != "shaped" or stack.axes != "QYX":
        return stack.axes
    first, middle, last = stack.shape
    if channels not in (1, 3) and channels in (first, last):
        return "CYX" if channels == first else "YXS"
    return "YXS" if last <= MOST_UNMARKED_BANDS and 2 * last < min(first, middle) else "QYX"


def _frames(stack: Any, axes: str, blank: bool) -> Iterator[Frame]:
    page = stack.keyframe
    # tifffile marks the fourth band of any array as alpha, so in its files that says nothing.
    alpha = page.extrasamples == (EXTRASAMPLE.UNASSALPHA,) and stack.kind != "shaped"
    alpha = alpha and stack.dtype in (np.uint8, np.uint16)
    if blank and not alpha:
        whole = np.broadcast_to(np.zeros((), stack.dtype), stack.shape)
    else:
        whole = stack.asarray(
            out="memmap" if stack.nbytes > IN_MEMORY_BYTES else None, maxworkers=1
        )
    last = [axes.index(axis) for axis in "YXCS" if axis in axes]
    whole = np.moveaxis(whole, last, range(-len(last), 0))
    missing = float(page.tags.valueof(GDAL_NODATA, "0").replace(",", ".") or 0)
    for place in itertools.product(*map(range, whole.shape[: -len(last)])):
        x = np.asarray(whole[place])
        x = x.reshape(*x.shape[:2], -1)
        if missing and (x == missing).all(2).any():
            raise UnfitError(f"it holds its no-data value, {missing:g}; fill those pixels in")
        if page.photometric == PHOTOMETRIC.MINISWHITE and x.dtype.kind in "bu":
            x = x ^ x.dtype.type(2**page.bitspersample - 1)
        x = x * np.uint8(255) if x.dtype == bool else x
        planes = Planes(upright(x, page.tags.valueof("Orientation")), alpha)
        if page.iccprofile and (picture := as_picture(planes)):
            picture.info["icc_profile"] = page.iccprofile
            yield picture
        else:
            yield planes
