"""The images to evaluate on: a run's own, or others, and what is known of their being unseen."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from revgen.data import leakage, sources
from revgen.data.image_set import Rows
from revgen.data.listing import summarise_skipped
from revgen.data.spec import Request
from revgen.errors import RevgenError, check_choice, class_index
from revgen.images.model import ImageModel
from revgen.storage.output import command_line
from revgen.storage.runs import read_config, read_record, run_of

SPLITS = ("held_out", "all")
SOURCE = ("name", "path", "root", "cache", "given", "split")
ASK = "Add data.path=FOLDER, or data=NAME for a named set."


class Evidence(NamedTuple):
    """The images that a model is judged on, in its shape.

    Attributes:
        source: The set's name or path.
        held_out: Those to evaluate on.
        train: The rest of the set, if there is a rest.
        own: Whether they are known to be the run's, with the split that it was trained with.
    """

    source: str
    held_out: Rows
    train: Rows | None
    own: bool


def read(
    model: ImageModel, folder: Path, keys: dict[str, Any], split: str, label: str | None = None
) -> Evidence:
    """The data that the `data` keys name, or else those of the run that holds the model's folder.

    With a label, only the images of that class.
    """
    check_choice("split", split, SPLITS)
    typed = {key: keys[key] for key in SOURCE if keys.get(key) is not None}
    config, record = read_config(run := run_of(folder)), read_record(run)
    saved, fingerprint = (config["data"], record.data) if config and record else ({}, None)
    by_default = not typed.keys() & {"name", "path"}
    name, path, root, cache, given, layout = map(
        (saved | typed if by_default else typed).get, SOURCE
    )
    if name is None and path is None:
        cause = "was trained on data from Python" if fingerprint else "is not in a run's folder"
        raise RevgenError(f"Which images? The model at {folder} {cause}. {ASK}")
    if (given is None) != (model.given_space is None):
        cure = "Add data.given=INPUTS" if given is None else "Leave out data.given"
        raise RevgenError(f"The model was{' not' * bool(given)} trained on pairs. {cure}.")
    source, whole = sources.from_keys(name, path, by_default), model.preparation.get("cropped_from")
    size, channels = keys.get("size") or whole, keys.get("channels")
    request = Request(size, channels, None, layout, label is not None, None, root, cache)
    request = request.for_model(model, crops=whole is not None)
    if run is not None and by_default:
        request = leakage.with_run_split(request, run)
    of_inputs = Request().for_model(model, given=True) if given else None
    images = sources.read(source, request, False, given, of_inputs)
    if images.skipped:
        logging.getLogger(__name__).warning(summarise_skipped(images.skipped))
    own = images.fingerprint == fingerprint
    if by_default and not own:
        raise RevgenError(
            f"{source} has changed since training, so held-out images may have been trained on. "
            "To use it as it is now, add "
            + command_line(f"{'data' if path is None else 'data.path'}={source}")
        )
    if split == "all" and own:
        raise RevgenError(f"The model was trained on {source}. Leave out split=all.")
    rows, held_out = images.rows, images.held_out | (split == "all")
    wanted = (rows.labels == class_index(label, images.classes, source)) | (label is None)
    fresh = rows.where(wanted & held_out).where(
        leakage.unseen(images, wanted & held_out, leakage.read_digests(folder))
    )
    train, fresh = (
        x.fixed_crops(request.crop_size) for x in (rows.where(wanted & ~held_out), fresh)
    )
    if len(fresh) == 0:
        raise RevgenError(
            f"{source} is too small to have held-out images, or they were all trained on. Give "
            "images that the model has not seen, with data.path=FOLDER split=all."
        )
    return Evidence(str(source), fresh, train or None, own)
