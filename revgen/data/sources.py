"""Any source of images, as a set to train on or to look at."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from revgen.data.array_reader import read_arrays, read_npy
from revgen.data.file_reader import read_files
from revgen.data.image_set import ImageSet
from revgen.data.listing import summarise_skipped
from revgen.data.named import NAMES, TORCHVISION, read_named
from revgen.data.pairs import with_inputs
from revgen.data.prepared import with_channels
from revgen.data.spec import Request, Size
from revgen.data.splitting import Collection, arrange
from revgen.data.tables import HUB
from revgen.errors import RevgenError, check_choice
from revgen.storage.output import PathLike, as_path


@dataclasses.dataclass(frozen=True, eq=False)
class FoundImages:
    """The images at a path, in the order of their files.

    Attributes:
        images: (N, C, H, W), in the data's own type and units. It may be mapped from the cache;
            changes never reach that.
        files: Each image's path from the folder, joined by "/". Page 2 of a stack is "a.tif#2".
        labels: Each image's class, or None.
        splits: "train" or "val" for each image.
        skipped: The files that could not be read, each with the cause.
        alpha: Whether the four channels are RGBA.
    """

    images: np.ndarray
    files: list[str]
    labels: list[str | None]
    splits: list[str]
    skipped: list[str]
    alpha: bool


def read_images(
    folder: PathLike,
    size: Size = None,
    channels: int | None = None,
    *,
    like: Any = None,
    given: bool = False,
    fit: str | None = None,
    split: str | None = None,
    labels: bool = True,
    cache: PathLike | None = None,
) -> FoundImages:
    """Read images as training does: upright, of one size, and in their own type and units.

    Args:
        folder: Image files at any depth, one such file, an archive, a parquet file, a .npy file or
            hf://OWNER/NAME.
        size: The side, or (height, width). By default the images' own if it is small and nearly all
            share it, and otherwise their usual proportions in about 32 by 32 pixels.
        channels: By default the images' own. 1 or 3 lays transparent pictures on white.
        like: A model, whose size, channels and type the images are given.
        given: Whether they are the inputs of that model of pairs.
        fit: "crop", the default; "pad"; or "tiles", which cuts images up at their own scale.
        split: "folders" or "content": whether folders such as test/ are held out, or are classes.
        labels: Without it, labels that cannot be used are no error, and all are None.
        cache: Where the prepared images are kept. By default ~/.cache/revgen.
    """
    request = Request(size, channels, fit, split, labels, cache=cache)
    if given and getattr(like, "given_space", None) is None:
        raise RevgenError("given=True reads the inputs of a model of pairs. Name one with like=.")
    request = request if like is None else request.for_model(like, given)
    found = _collect(located(folder), request)
    if found.skipped:
        logging.getLogger(__name__).warning(summarise_skipped(found.skipped))
    use, stored = arrange(found, request, by_content=False), found.pixels.array
    images = np.memmap(str(found.pixels.file), stored.dtype, "c", shape=stored.shape)
    return FoundImages(
        images=with_channels(np.asarray(images), use.rows.channels),
        files=list(found.files) or [f"{Path(folder).name}#{i + 1}" for i in range(len(images))],
        labels=[use.classes[label] if labels and label >= 0 else None for label in use.rows.labels],
        splits=["val" if held else "train" for held in use.held_out],
        skipped=list(found.skipped),
        alpha=found.spec.alpha,
    )


def from_keys(name: str | None, path: Any, of_run: bool = False) -> str | Path:
    """The source that the keys data= and data.path give."""
    if path is None:
        check_choice("data.name", name, NAMES)
        return str(name)
    if name is not None:
        raise RevgenError(f"data={name} and data.path name two sets of images. Give only one.")
    if str(path).startswith(HUB):
        return str(path)
    if of_run and not as_path(str(path)).exists():
        raise RevgenError(f"The run's images are no longer at {path}. Add data.path=FOLDER.")
    return Path(str(path))


def check_root(data: Any, request: Request) -> None:
    """Refuse a `root` beside anything but a set that can be downloaded."""
    if request.root is not None and not (isinstance(data, str) and data in TORCHVISION):
        raise RevgenError(
            f"data.root is a copy of a named set. Add data={' or '.join(TORCHVISION)}. "
            "For a folder of images, use data.path=."
        )


def read(
    data: Any,
    request: Request | None = None,
    to_train: bool = True,
    given: Any = None,
    given_request: Request | None = None,
) -> ImageSet:
    """The images to train on, and those held out. Remarks on them are logged as warnings.

    Args:
        data: One of NAMES; any other string or a Path, as in `read_images`; or an array, a list or
            a torch Dataset of images or of (image, label).
        request: By default, everything follows the images.
        to_train: Whether to refuse a set that has nothing to train on.
        given: The inputs that are paired with the images, from a source of any such kind.
        given_request: Their channels and type. Their size and fit are those of the images.
    """
    check_root(data, request := request or Request())
    found = _collect(data, request)
    is_one_file = isinstance(data, str | os.PathLike) and found.files == [Path(data).name]
    if to_train and is_one_file and request.crop is None and as_path(data).is_file():
        raise RevgenError(f"{data} is one image. Give the folder of images, or set data.crop=.")
    images = arrange(found, request, by_content=bool(found.files))
    if given is not None:
        shared: dict[str, Any] = {
            "size": found.spec.size,
            "crop": request.crop,
            "fit": found.spec.fit,
        }
        shared |= {"split": "content", "labels": False, "cache": request.cache}
        shared["usual_height"] = found.usual_height
        asked = dataclasses.replace(given_request or Request(), **shared)
        inputs = _collect(given, asked)
        images = with_inputs(images, found, arrange(inputs, asked, by_content=False), inputs)
    if to_train and images.held_out.all():
        raise RevgenError(
            f"There are no images to train on in {data}: all are in folders called val, valid, "
            "validation or test, or are copies of those. Add others, or set data.split=content."
        )
    return images


def located(data: PathLike) -> Path | str:
    """An address on the hub, or a path that exists."""
    if isinstance(data, str) and data.startswith(HUB):
        return data
    if not os.fspath(data) or not (path := as_path(data)).exists():
        kind = "file" if Path(data).suffix else "folder"
        raise RevgenError(f"There is no {kind} {data}. Give a folder that holds image files.")
    return path


def _collect(data: Any, request: Request) -> Collection:
    if isinstance(data, str) and data in NAMES:
        return read_named(data, request)
    if not isinstance(data, str | os.PathLike):
        return read_arrays(data, request)
    if isinstance(source := located(data), Path) and is_npy(source):
        return read_npy(source, request)
    return read_files(source, request)


def is_npy(path: Path) -> bool:
    """Whether this is the file of one array."""
    return path.suffix.lower() == ".npy" and path.is_file()
