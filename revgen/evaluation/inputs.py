"""The images that an evaluation reads: the real ones, and samples that a generator has saved."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from revgen.data import leakage, sources
from revgen.data.image_set import ImageSet, Rows
from revgen.data.listing import summarise_skipped
from revgen.data.prepared import evenly_spaced
from revgen.data.spec import MAX_SIDE, Request, as_key
from revgen.errors import RevgenError, class_index
from revgen.images.model import ImageModel
from revgen.storage.output import command_line
from revgen.storage.runs import read_config, read_record, run_of
from revgen.values import Values

SOURCE_KEYS = ("name", "path", "root", "cache", "given", "split")
ASK = "Add data.path=FOLDER, or data=NAME for a named set."
STATISTICS_IMAGES = 1000
"""How many real images give each channel's offset and scale, when there is no model to ask."""


class RealImages(NamedTuple):
    """The real images that a generator is compared with, prepared in the shape of its samples.

    Attributes:
        source: The data set's name or path.
        held_out: The images that the model has not been trained on.
        train: The rest of the set, if there is a rest.
        is_runs_own: Whether this is the data of the model's run, split as it was in training.
        standard_reference: The training split that the source itself defines, or all its images if
            it defines none. Unlike `train`, it does not depend on what revgen holds out.
        files: The file name of each image, indexed by `Rows.indices`. Arrays have none.
    """

    source: str
    held_out: Rows
    train: Rows | None
    is_runs_own: bool
    standard_reference: Rows | None = None
    files: Sequence[str] = ()


class SavedSamples(NamedTuple):
    """A generator's saved images. Their shape, values and device stand in for a model's."""

    rows: Rows
    shape: tuple[int, ...]
    values: Values
    device: torch.device


def for_model(
    model: ImageModel, folder: str, keys: dict[str, Any], split: str, label: str | None = None
) -> RealImages:
    """Read the data that the `data` keys name, or else that of the run that holds `folder`.

    With a label, only the images of that class are kept.
    """
    typed = {key: keys[key] for key in SOURCE_KEYS if keys.get(key) is not None}
    config, record = read_config(run := run_of(folder)), read_record(run)
    saved, fingerprint = (config["data"], record.data) if config and record else ({}, None)
    by_default = not typed.keys() & {"name", "path"}
    name, path, root, cache, given, layout = map(
        (saved | typed if by_default else typed).get, SOURCE_KEYS
    )
    if name is None and path is None:
        cause = "was trained on data from Python" if fingerprint else "is not in a run's folder"
        raise RevgenError(f"Which images? The model at {folder} {cause}. {ASK}")
    if (given is None) != (model.given_space is None):
        cure = "Add data.given=INPUTS" if given is None else "Leave out data.given"
        raise RevgenError(f"The model was{' not' * bool(given)} trained on pairs. {cure}.")
    source = sources.from_keys(name, path, by_default)
    uncropped = model.preparation.get("cropped_from")
    size, channels = keys.get("size") or uncropped, keys.get("channels")
    # Files are fitted as in training, even into tiles, so that trained-on images are recognised.
    is_array = name is not None or sources.is_npy(sources.locate(source))
    fit = None if is_array else model.preparation["fit"]
    request = Request(size, channels, fit, layout, label is not None, root=root, cache=cache)
    request = request.for_model(model, crops=uncropped is not None)
    if run is not None and by_default:
        request = leakage.with_run_split(request, run)
    of_inputs = Request().for_model(model, given=True) if given else None
    images = _read(source, request, given, of_inputs)
    is_runs_own = images.fingerprint == fingerprint
    if by_default and not is_runs_own:
        raise RevgenError(
            f"{source} has changed since training, so held-out images may have been trained on. "
            "To use it as it is now, add "
            + command_line(f"{'data' if path is None else 'data.path'}={source}")
        )
    if split == "all" and is_runs_own:
        raise RevgenError(f"The model was trained on {source}. Leave out split=all.")
    real = _split(source, request, images, split, label, leakage.read_digests(folder))
    if len(real.held_out) == 0:
        raise RevgenError(
            f"{source} is too small to have held-out images, or they were all trained on. Give "
            "images that the model has not seen, with data.path=FOLDER split=all."
        )
    return real._replace(is_runs_own=is_runs_own)


def for_samples(
    path: str,
    keys: dict[str, Any],
    split: str,
    label: str | None,
    device: torch.device,
    scratch: Path,
) -> tuple[SavedSamples, RealImages]:
    """Read saved samples, and the data that the `data` keys name at the size of those samples.

    The samples are decoded into `scratch` and memory-mapped, so it must outlive their use.
    """
    if keys.get("name") is None and keys.get("path") is None:
        raise RevgenError(f"Which real images are the samples to be compared with? {ASK}")
    if keys.get("given") is not None:
        raise RevgenError("data.given names the inputs of a model of pairs. Leave it out.")
    source, place = sources.from_keys(keys.get("name"), keys.get("path")), sources.locate(path)
    if isinstance(place, Path) and (place / "samples.json").is_file():
        place = place / "images"  # revgen also writes a grid beside them, which is no sample.
    size, channels = keys.get("size"), keys.get("channels")
    own_size = Request(size, channels, None, "content", False, cache=scratch, area=MAX_SIDE**2)
    samples = _read(place, own_size)
    rows, spec = samples.rows.where(samples.rows.indices.argsort()), samples.spec
    # Grey and colour pictures are compared in colour, so that a difference between them counts.
    is_picture = spec.dtype == "uint8" and rows.channels in (1, 3)
    request = Request(
        size=as_key(spec.size),
        channels=channels if is_picture else rows.channels,
        split=keys.get("split"),
        labels=label is not None,
        root=keys.get("root"),
        cache=keys.get("cache"),
        dtype=spec.dtype,
        alpha=spec.alpha,
    )
    images = _read(source, request)
    if images.rows.channels != rows.channels:
        if not is_picture or images.rows.channels not in (1, 3):
            raise RevgenError(
                f"The samples have {rows.channels} channels, and {source} has "
                f"{images.rows.channels}. Give real images of the same kind."
            )
        rows = dataclasses.replace(rows, channels=3)
        images = dataclasses.replace(images, rows=dataclasses.replace(images.rows, channels=3))
    most = max(16, min(STATISTICS_IMAGES, 2**22 // rows[:1].size))
    values = Values.of(images.rows[evenly_spaced(len(images.rows), most)], spec.alpha)
    real = _split(source, request, images, split, label, leakage.read_digests(None))
    return SavedSamples(rows, rows.shape[1:], values, device), real


def _read(source: str | Path, request: Request, *pairs: Any) -> ImageSet:
    images = sources.read(source, request, False, *pairs)
    if images.skipped:
        logging.getLogger(__name__).warning(summarise_skipped(images.skipped))
    return images


def _split(
    source: str | Path,
    request: Request,
    images: ImageSet,
    split: str,
    label: str | None,
    trained_on: np.ndarray,
) -> RealImages:
    """Divide a set. Held-out images whose digests are in `trained_on` are dropped."""
    rows, held_out = images.rows, images.held_out | (split == "all")
    wanted = (rows.labels == class_index(label, images.classes, source)) | (label is None)
    unseen = rows.where(wanted & held_out).where(
        leakage.unseen(images, wanted & held_out, trained_on)
    )
    is_test = images.held_out_by_source[rows.indices]
    reference = rows if split == "all" or is_test.all() else rows.where(~is_test)
    train, unseen, reference = (
        x.fixed_crops(request.crop_size)
        for x in (rows.where(wanted & ~held_out), unseen, reference)
    )
    return RealImages(str(source), unseen, train or None, False, reference, images.files)
