"""What the commands on a model's images share: reading a model and images, and writing images."""

import contextlib
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import revgen
from revgen.errors import RevgenError
from revgen.storage.output import whole_folder, write_json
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


def label_of(config: dict[str, Any], model: "ImageModel") -> Any:
    """The class that `label` names, or the list that it spells as [a,b] or a,b."""
    label = config["label"]
    if not isinstance(label, str) or label in model.classes or not {",", "["} & set(label):
        return label
    return [name.strip() for name in label.removeprefix("[").removesuffix("]").split(",")]


def read_pictures(
    source: str | None, model: "ImageModel", given: bool = False
) -> tuple["np.ndarray", list[str]]:
    """The images at a path, prepared as in training, and their names. Inputs are `given`."""
    path = required(
        source, f"{'given' if given else 'images'}=PATH", "an image file or a folder of them"
    )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:  # Keep no copy of them.
        found = revgen.read_images(
            path, like=model, given=given, split="content", labels=False, cache=cache
        )
        return found.images.copy(), found.files


def inputs_of(config: dict[str, Any], model: "ImageModel", names: list[str]) -> Any:
    """For a model of pairs, the input of each of these images."""
    if config["given"] is None or model.given_space is None:
        return config["given"]  # The model says what is amiss.
    from revgen.data.pairs import partners

    inputs, others = read_pictures(config["given"], model, given=True)
    if (places := partners(names, others, len(names), len(others))).min() < 0:
        raise RevgenError(f"{names[places.argmin()]} has no input in {config['given']}. Add one.")
    return inputs[places]


def write_pictures(
    folder: Path,
    model: "ImageModel",
    images: "Tensor",
    record: dict[str, Any],
    sheet: str,
    columns: int | None = None,
) -> None:
    """Write `images/`, a sheet of the first ones, and `samples.json`."""
    from revgen.evaluation.display import grid, grid_capacity, write_image, write_png

    with whole_folder(folder) as scratch:
        for index, image in enumerate(images):
            write_image(scratch / "images" / f"{index:06d}", image, model.values)
        shown = images[: (columns or 1) * grid_capacity(images.shape[1:])]
        write_png(scratch / sheet, grid(shown, columns, model.values))
        write_json(scratch / "samples.json", record)
    print(f"Wrote {len(images):,} images to {folder / 'images'}\nTogether: {folder / sheet}")
