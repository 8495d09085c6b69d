"""Any source of images, as a set to train on or to look at."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from revgen.data import files
from revgen.data.arrangement import arrange
from revgen.data.arrays import read_arrays, read_npy
from revgen.data.files import ARCHIVE, CURES
from revgen.data.folder import LOWER_WHITES, choose_white, read_folder, summarise
from revgen.data.images import ImageSet, Size, check_format
from revgen.data.named import NAMES, TORCHVISION, read_named
from revgen.data.pictures import WHITE_16
from revgen.data.pixels import with_channels
from revgen.errors import RevgenError, check_choice, check_integer
from revgen.storage.output import PathLike, as_path

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class FoundImages:
    """The images of a folder, in the order of their paths.

    Attributes:
        images: uint8 (N, C, H, W). It may be mapped from the cache; changes never reach that.
        files: Each image's path from the folder, joined by "/".
        labels: Each image's class, or None.
        splits: "train" or "val" for each image.
        skipped: The files that could not be read, each with the cause.
    """

    images: np.ndarray
    files: list[str]
    labels: list[str | None]
    splits: list[str]
    skipped: list[str]


def read_images(
    folder: PathLike,
    size: Size = None,
    channels: int | None = None,
    *,
    cache: PathLike | None = None,
    white: int = 0,
) -> FoundImages:
    """Read a folder as training does: each image upright, in sRGB, on white and of one size.

    Args:
        folder: Image files at any depth. Subfolders give the classes, or the split.
        size: The side, or (height, width). By default the images' own if they share one of at
            most 128 pixels, and otherwise 32.
        channels: 1 or 3. By default 3 if any image has colour.
        cache: Where the prepared images are kept. By default ~/.cache/revgen.
        white: A model's `white`, to scale 16-bit files as those that it was trained on.
            By default they are scaled by their own range.
    """
    check(folder, size=size, channels=channels, cache=cache)
    check_integer("white", white, 0, WHITE_16)
    if not (path := _existing(folder)).is_dir():
        raise RevgenError(f"{path} is not a folder. To look at an array, use numpy.load.")
    found = read_folder(path, size, cache, white)
    if found.skipped:
        log.warning(summarise(found.skipped))
    use, stored = arrange(found, channels, by_content=False), found.pixels
    images = np.memmap(str(stored.file), np.uint8, "c", shape=stored.array.shape)
    return FoundImages(
        images=with_channels(np.asarray(images), use.rows.channels),
        files=list(found.files),
        labels=[use.classes[label] if label >= 0 else None for label in use.rows.labels],
        splits=["val" if held else "train" for held in use.held_out],
        skipped=list(found.skipped),
    )


def read_file(path: Path, size: tuple[int, int], channels: int, white: int) -> np.ndarray:
    """One image (C, H, W), as `read_images` would give it."""
    found = files.decode(path, size, white or WHITE_16)
    if isinstance(found, files.Decoded) and not white:
        white, notes = choose_white(np.array([found.peak]))
        for note in notes:
            log.warning("%s: %s", path, note)
        if white in LOWER_WHITES:
            found = files.decode(path, size, white)
    if isinstance(found, str):
        raise RevgenError(f"Cannot use {path}: {found or 'it is not an image'}.")
    return with_channels(found.pixels, channels)


def from_keys(name: str | None, path: Any, of_run: bool = False) -> str | Path:
    """The source that the keys data= and data.path give."""
    if path is None:
        check_choice("data.name", name, NAMES)
        return str(name)
    if name is not None:
        raise RevgenError(f"data={name} and data.path name two sets of images. Give only one.")
    if of_run and not as_path(str(path)).exists():
        raise RevgenError(f"The run's images are no longer at {path}. Add data.path=FOLDER.")
    return Path(str(path))


def check(
    data: Any,
    *,
    root: PathLike | None = None,
    size: Size = None,
    channels: int | None = None,
    cache: PathLike | None = None,
) -> None:
    """Refuse impossible arguments of `read`, without reading."""
    check_format(size, channels)
    for key, value in ("data.root", root), ("data.cache", cache):
        if not isinstance(value, str | os.PathLike | None):
            raise RevgenError(f"{key}={value!r} is not possible. Give the path of a folder.")
    if root is not None and not (isinstance(data, str) and data in TORCHVISION):
        raise RevgenError(
            f"data.root is a copy of a named set. Add data={' or '.join(TORCHVISION)}. "
            "For a folder of images, use data.path=."
        )


def read(
    data: Any,
    *,
    root: PathLike | None = None,
    size: Size = None,
    channels: int | None = None,
    cache: PathLike | None = None,
    white: int = 0,
    to_train: bool = True,
) -> ImageSet:
    """The images to train on, and those held out. Remarks on them are logged as warnings.

    Args:
        data: One of NAMES; any other string or a Path, as a folder or a .npy file; or an array, a
            list or a torch Dataset of images or of (image, label).
        root: A copy on disk of a named set, to use in place of a download.
        size, channels, cache, white: As in `read_images`.
        to_train: Whether to refuse a set of which all is held out.
    """
    check(data, root=root, size=size, channels=channels, cache=cache)
    if isinstance(data, str) and data in NAMES:
        found = read_named(data, None if root is None else as_path(root), size, cache)
    elif not isinstance(data, str | os.PathLike):
        found = read_arrays(data, size)
    elif (path := _existing(data)).is_dir():
        found = read_folder(path, size, cache, white)
    else:
        found = read_npy(path, size, cache)
    images = arrange(found, channels, by_content=bool(found.files))
    if to_train and images.held_out.all():
        raise RevgenError(
            f"There are no images to train on in {data}: all are in folders called val, valid, "
            "validation or test, or are copies of those. Add others, or give that folder itself."
        )
    return images


def _existing(data: PathLike) -> Path:
    """The path, if it is that of a folder or a .npy file."""
    path = as_path(data)
    suffix = path.suffix.lower()
    if not os.fspath(data) or not path.exists():
        kind = "file" if suffix == ".npy" else "folder"
        raise RevgenError(f"There is no {kind} {data}. Give a folder that holds image files.")
    if path.is_dir() or suffix == ".npy":
        return path
    if CURES.get(suffix) == ARCHIVE:
        raise RevgenError(f"{path} is an archive. Extract it, and give the folder that comes out.")
    raise RevgenError(f"{path} is one file. Give a folder that holds image files, or a .npy file.")
