"""What the commands on a model's images share: reading a model and images, and writing images."""

import contextlib
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import revgen
from revgen.errors import RevgenError
from revgen.storage.output import as_path, whole_folder, write_json
from revgen.storage.runs import read_record, run_of

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from revgen.images.model import ImageModel


def required(value: Any, key: str, what: str) -> Any:
    """The value of a key that has no default."""
    if value is None:
        raise RevgenError(f"Which {key.partition('=')[0]}? Add {key}, with {what}.")
    return value


def image_model(config: dict[str, Any]) -> "ImageModel":
    """The model that the config names."""
    source = required(
        config["model"]["path"], "model=RUN", "the folder that `revgen train` printed"
    )

    from revgen.core.devices import reuse_freed_memory

    model = revgen.load(source, config["device"], own_network(config))
    if not isinstance(model, revgen.ImageModel):
        raise RevgenError(
            f"{source} reverses systems on vectors, and draws no images. In Python, use "
            "revgen.load(RUN).chain(systems)."
        )
    if model.device.type == "cpu":
        reuse_freed_memory()
    return model


def own_network(config: dict[str, Any]) -> Any:
    """The function that `model.network._target_` names, with the arguments given beside it.

    That key comes from the command line or a preset, and never from a model's or a run's folder.
    """
    if (network := config["model"].get("network")) is None:
        return None
    if not isinstance(network, dict) or "_target_" not in network:
        raise RevgenError("Name the function as model.network._target_=MODULE.FUNCTION.")
    import hydra

    return hydra.utils.instantiate(network, _partial_=True, _convert_="all")


def run_id(source: str) -> str | None:
    """The id of the run that holds this model, which outlasts its weights."""
    with contextlib.suppress(RevgenError):  # A model is of use even if its run's record is damaged.
        if record := read_record(run_of(source)):
            return record.id
    return None


def read_pictures(source: str | None, model: "ImageModel") -> tuple["np.ndarray", list[str]]:
    """One file's or a folder's images, prepared as in training, and their names."""
    from revgen.data import sources

    path = as_path(required(source, "images=PATH", "an image file or a folder of them"))
    channels, height, width = model.shape
    if path.is_file():
        return sources.read_file(path, (height, width), channels, model.white)[None], [path.name]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:  # Keep no copy of them.
        found = sources.read_images(path, (height, width), channels, cache=cache, white=model.white)
        return found.images.copy(), found.files


def write_pictures(
    folder: Path, images: "Tensor", record: dict[str, Any], sheet: str, columns: int | None = None
) -> None:
    """Write `images/`, a sheet of the first ones, and `samples.json`."""
    from revgen.evaluation.pictures import grid, grid_capacity, picture, write_png

    with whole_folder(folder) as scratch:
        for index, image in enumerate(images):
            write_png(scratch / "images" / f"{index:06d}.png", picture(image))
        shown = images[: (columns or 1) * grid_capacity(images.shape[1:])]
        write_png(scratch / sheet, grid(shown, columns))
        write_json(scratch / "samples.json", record)
    print(f"Wrote {len(images):,} images to {folder / 'images'}\nTogether: {folder / sheet}")
