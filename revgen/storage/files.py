"""A model's folder: `model.json` and `model.safetensors`. Reading it runs no code from it."""

import hashlib
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from revgen.errors import RevgenError, check_version
from revgen.storage.output import PathLike, as_path, whole_file, write_whole

FORMAT_VERSION = 1
DESCRIPTION, WEIGHTS = "model.json", "model.safetensors"
CHECKSUM = "sha256"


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
    weights = {name: weight.contiguous() for name, weight in weights.items()}
    checksum = torch.tensor(list(digest(description, weights)), dtype=torch.uint8)
    content = safetensors.torch.save(weights | {CHECKSUM: checksum})
    if path.exists() and path.read_bytes() == text:
        return write_whole(folder / WEIGHTS, content)
    with whole_file(path) as new_description, whole_file(folder / WEIGHTS) as new_weights:
        write_whole(new_weights, content)
        write_whole(new_description, text)
        path.unlink(missing_ok=True)


def find(model: PathLike) -> Path:
    """The model's own folder, given that or the folder of its run."""
    given = as_path(model)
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
    check_version(folder, description.pop("format_version"), FORMAT_VERSION)
    weights = safetensors.torch.load((folder / WEIGHTS).read_bytes())
    if bytes(weights.pop(CHECKSUM).tolist()) != digest(description, weights):
        raise ValueError("it fails its checksum")
    return description, weights


def digest(description: dict[str, Any], weights: dict[str, Tensor]) -> bytes:
    """The SHA-256 of both."""
    content = b"".join(weights[name].cpu().numpy().tobytes() for name in sorted(weights))
    return hashlib.sha256(content + json.dumps(description, sort_keys=True).encode()).digest()
