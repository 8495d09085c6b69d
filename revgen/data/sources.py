"""Any source of images, as a set to train on."""

import dataclasses
import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np

from revgen.data.arrays import read_arrays, resize
from revgen.data.folder import read_folder
from revgen.data.images import ImageSet, Size, check_format, with_channels
from revgen.data.named import NAMES, TORCHVISION, read_named
from revgen.errors import RevgenError
from revgen.output import PathLike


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
) -> ImageSet:
    """The images of a named set, a folder, an array or a Dataset."""
    check(data, root=root, size=size, channels=channels, cache=cache)
    if isinstance(data, str) and data in NAMES:
        images = read_named(data, None if root is None else Path(root).expanduser())
        if size is not None:
            images = ImageSet(resize(images.train, size), resize(images.val, size))
    elif isinstance(data, str | os.PathLike):
        images = read_folder(Path(data).expanduser(), size)
    else:
        images = read_arrays(data, size)
    images = with_channels(images, channels)
    digest = hashlib.sha256(images.train.tobytes() + images.val.tobytes()).hexdigest()
    return dataclasses.replace(
        images,
        train_labels=np.full(len(images.train), -1, np.int64),
        val_labels=np.full(len(images.val), -1, np.int64),
        fingerprint=digest,
    )
