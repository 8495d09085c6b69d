"""Reads and writes the folder of `revgen encode`: `codes.safetensors`, and a copy of the model."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from revgen.errors import RevgenError, check_version
from revgen.images.model import ImageModel
from revgen.storage.output import PathLike, as_path, whole_folder, write_whole

FORMAT_VERSION = 2
NAME = "codes.safetensors"
MAX_BYTES = 2**32


class Codes(NamedTuple):
    """The latent codes of some images, with what is needed to decode them and verify the result.

    Attributes:
        z: The codes, (N, steps + 2, C, H, W).
        files: The file name of each image.
        label: The class or classes that the images were encoded with.
        weights: The `digest` of the model that encoded them.
        run: The id of the run that the model was taken from, if any.
        pixels: The `checksum` that the decoded images must have.
        given: The input images that they are conditioned on, for a model of pairs.
    """

    z: Tensor
    files: list[str]
    steps: int
    label: str | list[str] | None
    weights: str
    run: str | None
    pixels: str
    given: Tensor | None = None

    def decode(self, model: ImageModel, batch_size: int | None = None) -> Tensor:
        """Recover the encoded images. It raises an error if the model or the checksum differs."""
        if model.digest() != self.weights:
            raise RevgenError(
                "These codes were made with other weights. Give the model/ that `revgen encode` "
                "wrote beside them."
            )
        images = model.decode(self.z, label=self.label, given=self.given, batch_size=batch_size)
        if checksum(model, images, self.z) != self.pixels:
            raise RevgenError(
                "The decoded images fail their checksum, so the codes are damaged. Copy them again."
            )
        return images


def checksum(model: ImageModel, images: Any, z: Tensor) -> str:
    """The SHA-256 of the images, or of z if they are floats or latents, which decode inexactly."""
    return hashlib.sha256(
        np.asarray(images if model.space.values.is_integer else z).tobytes()
    ).hexdigest()


def check_size(model: ImageModel, count: int, steps: int) -> None:
    """Raise an error if the codes of `count` images would not fit in one file."""
    most = MAX_BYTES // (8 * torch.Size(model.noise_shape(steps, exact=True)).numel())
    if count > most:
        raise RevgenError(
            f"One file holds the codes of {most:,} images, not {count:,}. Encode them in parts."
        )


def write(folder: Path, codes: Codes, model: ImageModel) -> Path:
    """Write the codes and their model into a new or empty folder, and return the codes' file."""
    facts = {"format_version": FORMAT_VERSION, **codes._asdict()}
    tensors = {key: x.contiguous() for key in ("z", "given") if (x := facts.pop(key)) is not None}
    metadata = {key: json.dumps(value) for key, value in facts.items()}
    with whole_folder(folder) as scratch:
        model.save(scratch / "model")
        write_whole(scratch / NAME, safetensors.torch.save(tensors, metadata))
    return folder / NAME


def find(codes: PathLike) -> Path:
    """The path of the codes' file, given either that file or its folder."""
    given = as_path(codes)
    if not (path := given / NAME if given.is_dir() else given).is_file():
        raise RevgenError(f"There are no codes at {given}. Give what `revgen encode` printed.")
    return path


def read(path: Path) -> Codes:
    """Load the codes from a file that `write` made."""
    try:
        content = path.read_bytes()  # safetensors opens only paths in UTF-8.
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        facts = {key: json.loads(value) for key, value in dict(header["__metadata__"]).items()}
        check_version(path, facts.pop("format_version"), FORMAT_VERSION)
        facts |= safetensors.torch.load(content)
        return Codes(**facts)
    except (KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise RevgenError(f"{path} is damaged, or holds no codes. Copy it again.") from error
