"""What the commands on a model's images share: reading a model and images, and writing images."""

import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import revgen
from revgen.errors import RevgenError
from revgen.output import write_whole

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from revgen.learned.model import ImageModel

TEXT_KEYS = ("model.path", "out", "label", "images", "to", "codes")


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
    model = revgen.load(source, config["device"])
    if not isinstance(model, revgen.ImageModel):
        raise RevgenError(
            f"{source} reverses systems on vectors, and draws no images. In Python, use "
            "revgen.load(RUN).chain(systems)."
        )
    return model


def run_id(source: str) -> str | None:
    """The id of the run that holds this model, which outlasts its weights."""
    given = Path(source).expanduser().resolve()
    for record in given / "run.json", given.parent / "run.json":
        if record.is_file():
            with contextlib.suppress(KeyError, TypeError, ValueError):
                return str(json.loads(record.read_bytes())["id"])
    return None


def read_pictures(source: str | None, model: "ImageModel") -> tuple["np.ndarray", list[str]]:
    """One file's or a folder's images, prepared as in training, and their names."""
    from revgen.data import sources

    path = Path(required(source, "images=PATH", "an image file or a folder of them")).expanduser()
    channels, height, width = model.shape
    if path.is_file():
        return sources.read_file(path, (height, width), channels)[None], [path.name]
    found = sources.read_images(path, (height, width), channels)
    return found.images, found.files


def write_pictures(
    folder: Path, images: "Tensor", record: dict[str, Any], sheet: str, columns: int | None = None
) -> None:
    """Write `images/`, a sheet of the first ones, and `samples.json`."""
    from revgen.evaluation.pictures import grid, grid_capacity, picture

    (folder / "images").mkdir(parents=True)
    for index, image in enumerate(images):
        picture(image).save(folder / "images" / f"{index:06d}.png")
    grid(images[: (columns or 1) * grid_capacity(images.shape[1:])], columns).save(folder / sheet)
    write_whole(folder / "samples.json", json.dumps(record, indent=2).encode())
    print(f"Wrote {len(images):,} images to {folder / 'images'}\nTogether: {folder / sheet}")
