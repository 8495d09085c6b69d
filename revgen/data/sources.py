"""The entry points for loading images: `read` for training and scoring, `read_images` for users."""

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
from revgen.data.splitting import LoadedImages, to_image_set
from revgen.errors import RevgenError, check_choice
from revgen.storage import hub
from revgen.storage.output import PathLike, as_path


@dataclasses.dataclass(frozen=True, eq=False)
class FoundImages:
    """The result of `read_images`, in the order of the files.

    Attributes:
        images: (N, C, H, W), in the data's own dtype and units. The array may be memory-mapped from
            the cache, but writing to it never changes the cache.
        files: Each image's path relative to the folder, with "/" as the separator. Page 2 of a
            stack is "a.tif#2".
        labels: Each image's class, or None.
        splits: "train" or "val" for each image.
        skipped: The files that could not be read, each with the reason.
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
    """Read images as training does: upright, resized to one size, and in their own dtype and units.

    Args:
        folder: A folder of image files at any depth, one image file, an archive, a parquet file, a
            .npy file or hf://OWNER/NAME.
        size: One side, or (height, width). By default, small images that nearly all share a size
            keep it. Others get their typical aspect ratio and an area of about 32 by 32 pixels.
        channels: Inferred from the images by default. With 1 or 3, transparent pictures are
            composited on white.
        like: A model. The images are converted to its size, channels and dtype.
        given: Match the inputs of `like`, a model that was trained on pairs, instead of its
            outputs.
        fit: "crop" (the default), "pad", or "tiles", which cuts images up at their own scale.
        split: With "folders", folders such as test/ are held out. With "content" they are classes.
        labels: If false, every label is None and unusable labels are not an error.
        cache: Where the prepared images are kept. The default is ~/.cache/revgen.
    """
    request = Request(size, channels, fit, split, labels, cache=cache)
    if given and getattr(like, "given_space", None) is None:
        raise RevgenError("given=True reads the inputs of a model of pairs. Name one with like=.")
    request = request if like is None else request.for_model(like, given)
    loaded = _load(locate(folder), request)
    if loaded.skipped:
        logging.getLogger(__name__).warning(summarise_skipped(loaded.skipped))
    image_set, stored = to_image_set(loaded, request, by_content=False), loaded.pixels.array
    images = np.memmap(str(loaded.pixels.file), stored.dtype, "c", shape=stored.shape)
    classes, indices = image_set.classes, image_set.rows.labels
    return FoundImages(
        images=with_channels(np.asarray(images), image_set.rows.channels),
        files=list(loaded.files) or [f"{Path(folder).name}#{i + 1}" for i in range(len(images))],
        labels=[classes[i] if labels and i >= 0 else None for i in indices],
        splits=["val" if held else "train" for held in image_set.held_out],
        skipped=list(loaded.skipped),
        alpha=loaded.spec.alpha,
    )


def from_keys(name: str | None, path: Any, of_run: bool = False) -> str | Path:
    """Turn the config keys `data` and `data.path` into a source for `read`.

    `of_run` says that the path comes from a saved run, which changes the error if it is missing.
    """
    if path is None:
        check_choice("data.name", name, NAMES)
        return str(name)
    if name is not None:
        raise RevgenError(f"data={name} and data.path name two sets of images. Give only one.")
    if str(path).startswith(hub.PREFIX):
        return str(path)
    if of_run and not as_path(str(path)).exists():
        raise RevgenError(f"The run's images are no longer at {path}. Add data.path=FOLDER.")
    return Path(str(path))


def check_root(data: Any, request: Request) -> None:
    """Refuse `data.root` unless the source is a named set that can be downloaded."""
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
    """Load a source, and split it into training and held-out images. Warnings are logged.

    Args:
        data: One of NAMES; a path or hub address, as in `read_images`; or an array, a list or a
            torch Dataset of images or of (image, label).
        request: The options. By default, everything is inferred from the images.
        to_train: Whether to refuse a set that has nothing to train on.
        given: The inputs to pair with the images, from any of the same kinds of source.
        given_request: The inputs' channels and dtype. They take their size and fit from the images.
    """
    check_root(data, request := request or Request())
    loaded = _load(data, request)
    is_one_file = isinstance(data, str | os.PathLike) and loaded.files == [Path(data).name]
    if to_train and is_one_file and request.crop is None and as_path(data).is_file():
        raise RevgenError(f"{data} is one image. Give the folder of images, or set data.crop=.")
    images = to_image_set(loaded, request, by_content=bool(loaded.files))
    if given is not None:
        asked = dataclasses.replace(
            given_request or Request(),
            size=loaded.spec.size,
            crop=request.crop,
            fit=loaded.spec.fit,
            split="content",
            labels=False,
            cache=request.cache,
            usual_height=loaded.usual_height,
        )
        inputs = _load(given, asked)
        images = with_inputs(images, loaded, to_image_set(inputs, asked, by_content=False), inputs)
    if to_train and images.held_out.all():
        raise RevgenError(
            f"There are no images to train on in {data}: all are in folders called val, valid, "
            "validation or test, or are copies of those. Add others, or set data.split=content."
        )
    return images


def locate(data: PathLike) -> Path | str:
    """Return a hub address unchanged, or else a Path that is checked to exist."""
    if isinstance(data, str) and data.startswith(hub.PREFIX):
        return data
    if not os.fspath(data) or not (path := as_path(data)).exists():
        kind = "file" if Path(data).suffix else "folder"
        raise RevgenError(f"There is no {kind} {data}. Give a folder that holds image files.")
    return path


def _load(data: Any, request: Request) -> LoadedImages:
    if isinstance(data, str) and data in NAMES:
        return read_named(data, request)
    if not isinstance(data, str | os.PathLike):
        return read_arrays(data, request)
    source = locate(data)
    return read_npy(Path(source), request) if is_npy(source) else read_files(source, request)


def is_npy(source: Path | str) -> bool:
    """Whether a result of `locate` is a .npy file."""
    return isinstance(source, Path) and source.suffix.lower() == ".npy" and source.is_file()
