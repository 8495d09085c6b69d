"""A model's folder: `model.json`, `model.safetensors` and a card. Reading it runs no code."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from revgen.errors import RevgenError, check_version
from revgen.storage import built_in, card, hub, migrations
from revgen.storage.output import PathLike, as_path, whole_file, write_whole

FORMAT_VERSION = 2
DESCRIPTION, WEIGHTS, CARD = "model.json", "model.safetensors", "README.md"
CHECKSUM = "sha256"


class Alias(NamedTuple):
    """Links a migrated model to its original hash, so that its saved codes still decode.

    Attributes:
        known_as: The hash of the model's files in their original format.
        content: The model's `digest` in the current format. The alias holds while this is the same.
    """

    known_as: str
    content: str


def write(
    folder: Path,
    description: dict[str, Any],
    weights: dict[str, Tensor],
    alias: Alias | None = None,
    *,
    float16: bool = False,
) -> None:
    """Write or replace a model. If this is interrupted, the files that are left belong together.

    A new folder appears in one move. In an existing one, the weights are replaced in one move, and
    a description that does not fit them is removed first. A card that the user has edited is kept.

    Args:
        float16: Round the networks' matrices and kernels to float16, which about halves the file.
            They load as float32, and the model's hash is that of the loaded weights.
    """
    if not folder.exists():
        with whole_file(folder) as scratch:
            scratch.mkdir()
            return write(scratch, description, weights, alias, float16=float16)
    weights = _narrowed(weights) if float16 else weights
    if alias is not None and identity(description, _widened(weights), alias) == alias.known_as:
        description = description | {"known_as": alias.known_as}
    path, may_write_card = folder / DESCRIPTION, not _has_edited_card(folder)
    text = (json.dumps({"format_version": FORMAT_VERSION, **description}, indent=2) + "\n").encode()
    content = with_checksum(description, weights)
    if path.exists() and path.read_bytes() == text:
        write_whole(folder / WEIGHTS, content)
    else:
        with whole_file(path) as new_description, whole_file(folder / WEIGHTS) as new_weights:
            write_whole(new_weights, content)
            write_whole(new_description, text)
            path.unlink(missing_ok=True)
    if may_write_card:
        write_whole(folder / CARD, card.text(description))


def with_checksum(description: dict[str, Any], tensors: dict[str, Tensor]) -> bytes:
    """The bytes of a safetensors file that holds the tensors, and their `digest` as CHECKSUM."""
    # The tensors are copied because safetensors refuses the shared memory of tied weights.
    tensors = {name: x.to("cpu", copy=True).contiguous() for name, x in tensors.items()}
    checksum = torch.tensor(list(digest(description, _widened(tensors))), dtype=torch.uint8)
    return safetensors.torch.save(tensors | {CHECKSUM: checksum})


def find(model: PathLike) -> Path:
    """Return the folder that holds a model's files.

    `model` is that folder, the folder of its run, the name of a built-in model, or hf://OWNER/NAME,
    which is downloaded into the hub's cache.
    """
    if isinstance(model, str) and model.startswith(hub.PREFIX):
        return hub.fetch_folder(model, DESCRIPTION, WEIGHTS)
    if built_in.is_named(model):
        return built_in.FOLDER / model
    given, names = as_path(model), built_in.names()
    for folder in (given, given / "model"):
        if (folder / DESCRIPTION).is_file():
            return folder
    cause = f"it holds no {DESCRIPTION}" if given.is_dir() else "that is not a folder"
    other = f" The built-in models are: {', '.join(names)}." if names else ""
    if str(given) in names and given.exists():
        other = f" It hides the built-in model of that name, which is at {built_in.FOLDER / given}."
    raise RevgenError(
        f"There is no model at {given}: {cause}. Give the folder that `revgen train` printed, "
        f"the model/ inside it, or {hub.PREFIX}OWNER/NAME.{other}"
    )


def read(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor], Alias | None]:
    """Read a model's description, weights and alias, check them, and migrate them if needed."""
    description = dict(json.loads((folder / DESCRIPTION).read_bytes()))
    check_version(folder, version := description.pop("format_version"), FORMAT_VERSION)
    weights = safetensors.torch.load((folder / WEIGHTS).read_bytes())
    weights = _widened(weights) if version > 1 else weights  # Format 1 hashed the stored bytes.
    if bytes(weights.pop(CHECKSUM).tolist()) != digest(description, weights):
        raise ValueError("it fails its checksum")
    return migrated(description, weights, version)


def migrated(
    description: dict[str, Any], weights: dict[str, Tensor], version: int
) -> tuple[dict[str, Any], dict[str, Tensor], Alias | None]:
    """Convert a model to the current format. If that changes its hash, it gets an alias."""
    known_as = description.get("known_as")
    if version < FORMAT_VERSION:
        known_as = known_as or digest(description, weights).hex()
    description = {key: value for key, value in description.items() if key != "known_as"}
    description = migrations.description(description, version)
    weights = migrations.weights(weights, version)
    alias = Alias(known_as, digest(description, weights).hex()) if known_as else None
    return description, weights, alias


def identity(description: dict[str, Any], weights: dict[str, Tensor], alias: Alias | None) -> str:
    """The hash that identifies a model: its alias if that still holds, or else its `digest`."""
    content = digest(description, weights).hex()
    return alias.known_as if alias is not None and alias.content == content else content


def digest(description: dict[str, Any], weights: dict[str, Tensor]) -> bytes:
    """The SHA-256 of the weights and the description."""
    content = b"".join(_bytes(weights[name]) for name in sorted(weights))
    return hashlib.sha256(content + json.dumps(description, sort_keys=True).encode()).digest()


def _bytes(weight: Tensor) -> bytes:
    """The raw bytes. A view as uint8 also works for dtypes that NumPy lacks, such as bfloat16."""
    return weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def _narrowed(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights, with the networks' matrices and kernels in float16 unless they would overflow.

    Biases, the data's statistics and the last step's scales are small, and stay in float32.
    """
    large = {
        name: weight.half()
        for name, weight in weights.items()
        if name.startswith(("network.", "guide."))
        and weight.dtype == torch.float32
        and weight.ndim > 1
    }
    return weights | {name: weight for name, weight in large.items() if weight.isfinite().all()}


def _widened(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: x.float() if x.dtype == torch.float16 else x for name, x in weights.items()}


def _has_edited_card(folder: Path) -> bool:
    """Whether the folder has a card other than the one that its description gives."""
    try:
        description = json.loads((folder / DESCRIPTION).read_bytes())
        return (folder / CARD).read_bytes() != card.text(description)
    except (OSError, ValueError, TypeError, LookupError):
        return (folder / CARD).exists()
