"""Images at their own sizes, one at a time, and the masks and inputs that go with them."""

import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from revgen.data import decoding, file_sources
from revgen.data.array_reader import Arrays, load_npy
from revgen.data.decoding import Decoded
from revgen.data.listing import complaint, list_files, summarise_skipped
from revgen.data.pairs import key_of
from revgen.data.sources import is_npy, located
from revgen.data.spec import OWN_SIZE, ImageSpec, Request
from revgen.data.splitting import GREY_SLACK
from revgen.errors import RevgenError
from revgen.storage.output import PathLike


def each_image(
    source: PathLike, model: Any, holes: bool = False
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """The name, the image (C, H, W) and the clear or NaN pixels (H, W) of each file or page.

    Results must keep these pixels, so a file with more colour or depth than the model is refused.
    So is one with clear pixels that the model cannot hold, unless they are wanted as `holes`.
    """
    request: Any = Request().for_model(model)
    spec = ImageSpec(
        OWN_SIZE,
        request.channels,
        request.dtype,
        request.alpha,
        "crop",
        request.white_level,
        holes=holes,
    )
    channels = spec.channels
    is_widened = spec.is_picture and spec.dtype in ("uint8", "uint16") and not _is_array(source)
    wide = spec._replace(channels=4, alpha=True) if is_widened else spec
    for name, x, converted in _each(source, wide):
        clear, loss = np.isnan(x).any(0), ""
        if converted and spec.dtype == "uint8" and not spec.white_level:
            loss = "more than 8 bits"
        elif is_widened:
            top = np.iinfo(x.dtype).max
            clear = x[3] <= (0 if spec.alpha else top // 2)
            if channels == 1 and np.ptp(x[:3], axis=0).max() > GREY_SLACK:
                loss = "colour"
            elif not (spec.alpha or holes) and x[3].min() < top:
                loss = "transparency"
            x = x[1:2] if channels == 1 else x[:channels]
        if loss:
            raise RevgenError(
                f"{name} has {loss}, which the model's {model.values.summary(channels)} images "
                "would lose. Convert it first, or use a model that was trained on such images."
            )
        yield name, x, clear


def input_spec(model: Any) -> ImageSpec:
    """How a model of pairs takes its inputs: at the scale of its crops, or else in its own size."""
    request: Any = Request().for_model(model, given=True)
    size = OWN_SIZE if "cropped_from" in model.preparation else request.sides
    zoom = model.preparation.get("zoom", 1.0)
    return ImageSpec(size, request.channels, request.dtype, request.alpha, request.fit, 0, zoom)


def each_input(source: PathLike, model: Any) -> Iterator[tuple[str, np.ndarray]]:
    """The name and the image (C, H, W) of each input of a model of pairs."""
    return ((name, x) for name, x, _ in _each(source, input_spec(model)))


def each_mask(source: PathLike) -> Iterator[np.ndarray]:
    """Each mask (H, W) at a path, which is true above half of its greatest value."""
    if _is_array(source):
        array = load_npy(Path(located(source)))
        yield from (x > x.max() / 2 for x in array.reshape(-1, *array.shape[-2:]))
        return
    found = file_sources.of(located(source))
    survey = found.survey(None)
    if any(header.uses_alpha for header, _ in survey.headers):
        raise RevgenError(
            f"The mask {source} has clear pixels, which may be the hole or all the rest. Save it "
            "as white on black, or give no mask and erase the hole in the image itself."
        )
    dtype = max(survey.headers, key=lambda pair: pair[1])[0].dtype if survey.headers else "uint8"
    for _, x, _ in _each(source, ImageSpec(OWN_SIZE, 1, dtype, False, "crop", 0)):
        yield x[0] > x.max() / 2


def _is_array(source: PathLike) -> bool:
    return is_npy(Path(located(source)))


def _each(source: PathLike, spec: ImageSpec) -> Iterator[tuple[str, np.ndarray, bool]]:
    """Each image's name, its pixels, and whether it had another type. Nothing is cached."""
    path = located(source)
    if isinstance(path, Path) and is_npy(path):
        arrays = Arrays(load_npy(path), Request(channels=spec.channels), str(path))
        converted = arrays.items.dtype.name not in ("bool", spec.dtype)
        yield from (
            (f"{path.name}#{i}", x, converted) for i, (x, _) in enumerate(arrays.prepared(spec), 1)
        )
        return
    skipped: list[str] = []
    count, found = 0, file_sources.of(path)
    for file in found.files(found.survey(spec.channels).is_packed, skipped):
        with decoding.decoder_settings(long_text=True):
            result = decoding.decode(file, spec)
        if isinstance(result, Decoded):
            count += 1
            for page, image in enumerate(result.images, 1):
                yield file.name + f"#{page}" * (len(result.images) > 1), image, result.converted
        elif result or Path(path).is_file():
            skipped.append(complaint(file.name, result or "not an image"))
    if not count:
        raise RevgenError(f"There are no readable images in {path}. {summarise_skipped(skipped)}")
    if skipped:
        logging.getLogger(__name__).warning(summarise_skipped(skipped))


def partner_reader(
    source: PathLike, read: Callable[[PathLike], Iterator[np.ndarray]]
) -> Callable[[str], np.ndarray]:
    """What gives the partner of each image in turn, such as its mask, from the image's name.

    In a folder, that is the file with the same name. A file has one for all, or one for each.
    """
    if not (path := Path(located(source))).is_dir():
        start = list(itertools.islice(found := read(path), 2))
        rest = itertools.repeat(start[0]) if len(start) == 1 else itertools.chain(start, found)
        return lambda name: _next(rest, name, path)
    suffixes = (*decoding.image_suffixes(), ".npy")
    names = {key_of(n): n for n in list_files(path).names if n.lower().endswith(suffixes)}

    @functools.lru_cache(1)
    def pages(key: str) -> Iterator[np.ndarray]:
        return read(path / names[key]) if key in names else iter(())

    return lambda name: _next(pages(key_of(re.sub(r"#\d+$", "", name))), name, path)


def _next(found: Iterator[np.ndarray], name: str, path: Path) -> np.ndarray:
    if (partner := next(found, None)) is None:
        raise RevgenError(f"{name} has no partner in {path}. Give one for all, or one for each.")
    return partner
