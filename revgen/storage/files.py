"""A model's folder: `model.json` and `model.safetensors`. Reading it runs no code from it."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from revgen.errors import RevgenError, check_version
from revgen.storage import migrations
from revgen.storage.output import PathLike, as_path, whole_file, write_whole

FORMAT_VERSION = 2
DESCRIPTION, WEIGHTS = "model.json", "model.safetensors"
CHECKSUM = "sha256"


class Alias(NamedTuple):
    """The hash that a migrated model had in its first files, and by which its codes know it.

    Attributes:
        known_as: That hash.
        content: The model's `digest` in today's format. The alias lapses once that has changed.
    """

    known_as: str
    content: str


def write(
    folder: Path,
    description: dict[str, Any],
    weights: dict[str, Tensor],
    alias: Alias | None = None,
) -> None:
    """Write or replace the two files as one: whenever this stops, they belong together.

    A new folder appears in one move. In an old one, the weights are replaced in one move, and a
    description that does not fit them is taken away first.
    """
    if not folder.exists():
        with whole_file(folder) as scratch:
            scratch.mkdir()
            return write(scratch, description, weights, alias)
    if alias is not None and identity(description, weights, alias) == alias.known_as:
        description = description | {"known_as": alias.known_as}
    path = folder / DESCRIPTION
    text = (json.dumps({"format_version": FORMAT_VERSION, **description}, indent=2) + "\n").encode()
    content = with_checksum(description, weights)
    if path.exists() and path.read_bytes() == text:
        return write_whole(folder / WEIGHTS, content)
    with whole_file(path) as new_description, whole_file(folder / WEIGHTS) as new_weights:
        write_whole(new_weights, content)
        write_whole(new_description, text)
        path.unlink(missing_ok=True)


def with_checksum(description: dict[str, Any], tensors: dict[str, Tensor]) -> bytes:
    """The bytes of a safetensors file that holds the tensors, and their `digest` as CHECKSUM."""
    # Copies, because safetensors refuses the shared memory of tied weights.
    tensors = {name: x.to("cpu", copy=True).contiguous() for name, x in tensors.items()}
    checksum = torch.tensor(list(digest(description, tensors)), dtype=torch.uint8)
    return safetensors.torch.save(tensors | {CHECKSUM: checksum})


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


def read(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor], Alias | None]:
    """What `write` was given, in today's format."""
    description = dict(json.loads((folder / DESCRIPTION).read_bytes()))
    check_version(folder, version := description.pop("format_version"), FORMAT_VERSION)
    weights = safetensors.torch.load((folder / WEIGHTS).read_bytes())
    if bytes(weights.pop(CHECKSUM).tolist()) != digest(description, weights):
        raise ValueError("it fails its checksum")
    return migrated(description, weights, version)


def migrated(
    description: dict[str, Any], weights: dict[str, Tensor], version: int
) -> tuple[dict[str, Any], dict[str, Tensor], Alias | None]:
    """A model of any format in today's, with the hash that it had if that has changed."""
    known_as = description.get("known_as")
    if version < FORMAT_VERSION:
        known_as = known_as or digest(description, weights).hex()
    description = {key: value for key, value in description.items() if key != "known_as"}
    description = migrations.description(description, version)
    weights = migrations.weights(weights, version)
    alias = Alias(known_as, digest(description, weights).hex()) if known_as else None
    return description, weights, alias


def identity(description: dict[str, Any], weights: dict[str, Tensor], alias: Alias | None) -> str:
    """The hash that a model is known by."""
    content = digest(description, weights).hex()
    return alias.known_as if alias is not None and alias.content == content else content


def digest(description: dict[str, Any], weights: dict[str, Tensor]) -> bytes:
    """The SHA-256 of both."""
    content = b"".join(_bytes(weights[name]) for name in sorted(weights))
    return hashlib.sha256(content + json.dumps(description, sort_keys=True).encode()).digest()


def _bytes(weight: Tensor) -> bytes:
    """Viewed as bytes, even a type that NumPy lacks can be read."""
    return weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
