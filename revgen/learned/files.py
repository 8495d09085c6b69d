"""A model's folder: `model.json` and `model.safetensors`. Reading it runs no code from it."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from revgen.errors import RevgenError
from revgen.output import PathLike, whole_file, write_whole

FORMAT_VERSION = 1
DESCRIPTION, WEIGHTS = "model.json", "model.safetensors"


def write(folder: Path, description: dict[str, Any], weights: dict[str, Tensor]) -> None:
    """Write or replace the two files as one: whenever this stops, they belong together.

    A new folder appears in one move. In an old one, the weights are replaced in one move, and a
    description that does not fit them is taken away first.
    """
    if not folder.exists():
        with whole_file(folder) as scratch:
            scratch.mkdir()
            return write(scratch, description, weights)
    path = folder / DESCRIPTION
    text = (json.dumps({"format_version": FORMAT_VERSION, **description}, indent=2) + "\n").encode()
    content = safetensors.torch.save({name: w.contiguous() for name, w in weights.items()})
    if path.exists() and path.read_bytes() == text:
        return write_whole(folder / WEIGHTS, content)
    with whole_file(path) as new_description, whole_file(folder / WEIGHTS) as new_weights:
        write_whole(new_weights, content)
        write_whole(new_description, text)
        path.unlink(missing_ok=True)


def find(model: PathLike) -> Path:
    """The model's own folder, given that or the folder of its run."""
    given = Path(model).expanduser()
    for folder in (given, given / "model"):
        if (folder / DESCRIPTION).is_file():
            return folder
    cause = f"it holds no {DESCRIPTION}" if given.is_dir() else "that is not a folder"
    raise RevgenError(
        f"There is no model at {given}: {cause}. Give the folder that `revgen train` printed, "
        "or the model/ inside it."
    )


def read(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The description and the weights that `write` was given."""
    description = dict(json.loads((folder / DESCRIPTION).read_bytes()))
    if (version := description.pop("format_version")) != FORMAT_VERSION:
        raise RevgenError(
            f"The model at {folder} has format {version}, and this revgen reads format "
            f"{FORMAT_VERSION}. Upgrade revgen."
        )
    return description, safetensors.torch.load((folder / WEIGHTS).read_bytes())
