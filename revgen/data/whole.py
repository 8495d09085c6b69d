"""Images at their own sizes, one at a time, and the masks and inputs that go with them."""

import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from revgen.data import contents, files
from revgen.data.arrays import Arrays, load_npy
from revgen.data.files import Decoded
from revgen.data.folder import summarise
from revgen.data.form import OWN_SIZE, Form, Request
from revgen.data.listing import complaint, list_files
from revgen.data.pairs import key_of
from revgen.data.pixels import with_channels
from revgen.data.sources import is_npy, located
from revgen.errors import RevgenError
from revgen.storage.output import PathLike

RGBA = Form(OWN_SIZE, 4, "uint8", True, "crop", 0)


def form_for(model: Any, given: bool = False) -> Form:
    """The channels and the type of a model's images, or of its inputs, at any size."""
    request: Any = Request().like(model, given)
    return Form(OWN_SIZE, request.channels, request.dtype, request.alpha, "crop", request.white)


def each_image(
    source: PathLike, form: Form, quiet: bool = False
) -> Iterator[tuple[str, np.ndarray]]:
    """The name and the image (C, H, W) of each file or page at a path.

    Nothing is cached. Unless it is `quiet`, files that cannot be read are named at the end.
    """
    if is_npy(path := Path(located(source))):
        images = Arrays(load_npy(path), Request(channels=form.channels), str(path)).prepared(form)
        yield from ((f"{path.name}#{i}", image) for i, (image, _) in enumerate(images, 1))
        return
    skipped: list[str] = []
    count, found = 0, contents.on_disk(path, loose_only=False)
    for file in found.files(found.survey().is_packed, skipped):
        with files.decoder_settings(long_text=True):
            result = files.decode(file, form)
        if isinstance(result, Decoded):
            count += 1
            for page, image in enumerate(result.images, 1):
                yield file.name + f"#{page}" * (len(result.images) > 1), image
        elif result or path.is_file():
            skipped.append(complaint(file.name, result or "not an image"))
    if not count:
        raise RevgenError(f"There are no readable images in {path}. {summarise(skipped)}")
    if skipped and not quiet:
        logging.getLogger(__name__).warning(summarise(skipped))


def each_mask(source: PathLike) -> Iterator[np.ndarray]:
    """Each mask (H, W) at a path. A picture's is true where it is white and opaque."""
    if is_npy(path := Path(located(source))):
        array = load_npy(path)
        levels = iter(array.reshape(-1, *array.shape[-2:]))
    else:
        pictures = (image for _, image in each_image(path, RGBA))
        levels = (with_channels(x[:3], 1)[0] * x[3].astype(np.uint16) for x in pictures)
    return (level > level.max() / 2 for level in levels)


def partners(
    source: PathLike, read: Callable[[PathLike], Iterator[np.ndarray]]
) -> Callable[[str], np.ndarray]:
    """What gives the partner of each image in turn, such as its mask, from the image's name.

    In a folder, that is the file with the same name. A file has one for all, or one for each.
    """
    if not (path := Path(located(source))).is_dir():
        start = list(itertools.islice(found := read(path), 2))
        rest = itertools.repeat(start[0]) if len(start) == 1 else itertools.chain(start, found)
        return lambda name: _next(rest, name, path)
    suffixes = (*files.image_suffixes(), ".npy")
    names = {key_of(n): n for n in list_files(path).names if n.lower().endswith(suffixes)}

    @functools.lru_cache(1)
    def pages(key: str) -> Iterator[np.ndarray]:
        return read(path / names[key]) if key in names else iter(())

    return lambda name: _next(pages(key_of(re.sub(r"#\d+$", "", name))), name, path)


def _next(found: Iterator[np.ndarray], name: str, path: Path) -> np.ndarray:
    if (partner := next(found, None)) is None:
        raise RevgenError(f"{name} has no partner in {path}. Give one for all, or one for each.")
    return partner
