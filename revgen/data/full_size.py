"""Reading images one at a time at their original size, with their masks and paired inputs.

Inpainting, upscaling and translation use this. Nothing is cached.
"""

import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from revgen.data import decoding, file_sources
from revgen.data.array_reader import ArraySource, load_npy
from revgen.data.decoding import Decoded
from revgen.data.listing import list_files, skip_note, summarise_skipped
from revgen.data.pairs import index_by_key, pairing_key
from revgen.data.sources import is_npy, locate
from revgen.data.spec import OWN_SIZE, ImageSpec, Request
from revgen.data.splitting import GREY_TOLERANCE
from revgen.errors import RevgenError
from revgen.storage.output import PathLike


def each_image(
    source: PathLike, model: Any, holes: bool = False
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield (name, image (C, H, W), mask (H, W) of transparent or NaN pixels) per file or page.

    Inpainting and upscaling promise to preserve their input, so a file is refused if converting it
    for the model would lose its colour, bit depth or transparency. With `holes`, transparent and
    NaN pixels are accepted, as the region to inpaint.
    """
    spec = _spec_of(model)._replace(size=OWN_SIZE, fit="crop", allows_nan=holes)
    channels, path = spec.channels, locate(source)
    # Pictures are read as RGBA, to see whether they have colour or transparency.
    as_rgba = spec.is_picture and spec.dtype in ("uint8", "uint16") and not is_npy(path)
    read_as = spec._replace(channels=4, alpha=True) if as_rgba else spec
    for name, x, converted in _each(path, read_as):
        transparent, lost = np.isnan(x).any(0), ""
        if converted and spec.dtype == "uint8" and not spec.white_level:
            lost = "more than 8 bits"
        elif as_rgba:
            top = np.iinfo(x.dtype).max
            transparent = x[3] <= (0 if spec.alpha else top // 2)
            if channels == 1 and np.ptp(x[:3], axis=0).max() > GREY_TOLERANCE:
                lost = "colour"
            elif not (spec.alpha or holes) and x[3].min() < top:
                lost = "transparency"
            x = x[1:2] if channels == 1 else x[:channels]
        if lost:
            raise RevgenError(
                f"{name} has {lost}, which the model's {model.values.summary(channels)} images "
                "would lose. Convert it first, or use a model that was trained on such images."
            )
        yield name, x, transparent


def input_spec(model: Any) -> ImageSpec:
    """Return the spec for the inputs of a model that was trained on pairs.

    A model that was trained on crops takes any size, at its training scale. Any other takes its own
    size.
    """
    spec = _spec_of(model, given=True)
    size = OWN_SIZE if "cropped_from" in model.preparation else spec.size
    return spec._replace(size=size, white_level=0, zoom=model.preparation.get("zoom", 1.0))


def _spec_of(model: Any, given: bool = False) -> ImageSpec:
    own: Any = Request().for_model(model, given)
    return ImageSpec(own.sides, own.channels, own.dtype, own.alpha, own.fit, own.white_level)


def each_input(source: PathLike, model: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Yield (name, image (C, H, W)) for each input of a model that was trained on pairs."""
    for name, x, converted in _each(locate(source), spec := input_spec(model)):
        if converted and spec.dtype == "uint16":  # 8-bit values would be multiplied by 257.
            raise RevgenError(
                f"{name} is not 16-bit, as the model's inputs were in training, so its units are "
                "unclear. Save it as 16-bit, in the units of those inputs."
            )
        yield name, x


def each_mask(source: PathLike) -> Iterator[np.ndarray]:
    """Yield each mask at a path as booleans (H, W), true where it exceeds half of its maximum."""
    if is_npy(path := locate(source)):
        array = load_npy(Path(path))
        yield from (x > x.max() / 2 for x in array.reshape(-1, *array.shape[-2:]))
        return
    files = file_sources.open_source(path)
    survey = files.survey(None)
    if any(header.uses_alpha for header, _ in survey.headers):
        raise RevgenError(
            f"The mask {source} has transparent pixels, which may be the hole or all the rest. "
            "Save it as white on black, or give no mask and erase the hole in the image itself."
        )
    dtype = max(survey.headers, key=lambda pair: pair[1])[0].dtype if survey.headers else "uint8"
    spec = ImageSpec(OWN_SIZE, 1, dtype, False, "crop", 0)
    yield from (x[0] > x.max() / 2 for _, x, _ in _decoded(path, files, survey.is_packed, spec))


def _each(path: Path | str, spec: ImageSpec) -> Iterator[tuple[str, np.ndarray, bool]]:
    """Yield (name, image, whether its dtype was converted) from a .npy file or from image files."""
    if not is_npy(path):
        files = file_sources.open_source(path)
        return _decoded(path, files, files.survey(spec.channels).is_packed, spec)
    arrays = ArraySource(load_npy(Path(path)), Request(channels=spec.channels), str(path))
    converted, name = arrays.items.dtype.name not in ("bool", spec.dtype), Path(path).name
    return ((f"{name}#{i}", x, converted) for i, (x, _) in enumerate(arrays.prepared(spec), 1))


def _decoded(
    path: Path | str, files: file_sources.FileSource, is_packed: bool, spec: ImageSpec
) -> Iterator[tuple[str, np.ndarray, bool]]:
    skipped: list[str] = []
    count = 0
    for file in files.files(is_packed, skipped):
        with decoding.decoder_settings(long_text=True):
            result = decoding.decode(file, spec)
        if isinstance(result, Decoded):
            count += 1
            for page, image in enumerate(result.images, 1):
                yield file.name + f"#{page}" * (len(result.images) > 1), image, result.converted
        elif result or Path(path).is_file():
            skipped.append(skip_note(file.name, result or "not an image"))
    if not count:
        raise RevgenError(f"There are no readable images in {path}. {summarise_skipped(skipped)}")
    if skipped:
        logging.getLogger(__name__).warning(summarise_skipped(skipped))


def partner_reader(
    source: PathLike, read: Callable[[PathLike], Iterator[np.ndarray]]
) -> Callable[[str], np.ndarray]:
    """Make a function that takes an image's name and returns its partner, such as its mask.

    Call it once per image, in order. If `source` is a folder, the partner is the file with the same
    name. If it is a file, it holds either one partner for all images or one for each in turn.
    `read` yields the arrays in a file. Unlike `pairs.partners`, this needs no list of the images in
    advance.
    """
    if not (path := Path(locate(source))).is_dir():
        start = list(itertools.islice(found := read(path), 2))
        rest = itertools.repeat(start[0]) if len(start) == 1 else itertools.chain(start, found)
        return lambda name: _next(rest, name, path)
    suffixes = (*decoding.image_suffixes(), ".npy")
    names = [name for name in list_files(path).names if name.lower().endswith(suffixes)]
    indices = index_by_key(names)

    @functools.lru_cache(1)
    def pages(key: str) -> Iterator[np.ndarray]:
        return read(path / names[indices[key]]) if key in indices else iter(())

    return lambda name: _next(pages(pairing_key(re.sub(r"#\d+$", "", name))), name, path)


def _next(found: Iterator[np.ndarray], name: str, path: Path) -> np.ndarray:
    if (partner := next(found, None)) is None:
        raise RevgenError(f"{name} has no partner in {path}. Give one for all, or one for each.")
    return partner
