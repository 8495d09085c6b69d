"""Models from their folders, through a fixed table of kinds."""

from typing import Any

import torch
from safetensors import SafetensorError

from revgen.core.devices import choose_device
from revgen.core.diffusion import Schedule
from revgen.errors import RevgenError
from revgen.images.model import ImageModel
from revgen.storage import files
from revgen.storage.output import PathLike
from revgen.systems.mlp import VectorModel

KINDS: dict[str, Any] = {
    "images": lambda schedule, **rest: ImageModel(schedule=Schedule(**schedule), **rest),
    "vectors": VectorModel,
}


def build(kind: str, **description: Any) -> Any:
    """The untrained model that `describe` described."""
    with torch.random.fork_rng(devices=[]):
        return KINDS[kind](**description)


def load(model: PathLike, device: str | torch.device | None = None) -> Any:
    """Read the `ImageModel` or `VectorModel` in a run's folder, or in one that `save` wrote.

    Args:
        model: The folder.
        device: "cpu" or "cuda". By default a GPU, if there is one.
    """
    folder, device = files.find(model), choose_device(device)
    faults = OSError, ValueError, TypeError, LookupError, RuntimeError, SafetensorError
    try:
        description, weights = files.read(folder)
        loaded = build(**description)
        loaded.load_state_dict(weights)
    except faults as error:
        raise RevgenError(
            f"The model at {folder} is damaged ({str(error).splitlines()[0]}). Copy it again."
        ) from error
    return loaded.requires_grad_(False).eval().to(device)
