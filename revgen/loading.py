"""Build and load models. No name that is read from a file is ever imported or called."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from revgen.core.devices import choose_device
from revgen.core.diffusion import Schedule
from revgen.errors import RevgenError, is_out_of_memory, qualified_name
from revgen.images.model import ImageModel
from revgen.networks.interface import NetworkFactory
from revgen.storage import files
from revgen.storage.output import PathLike
from revgen.systems.mlp import VectorModel


def build(description: dict[str, Any], network: NetworkFactory | None = None) -> Any:
    """Build an untrained model from the result of a model's `describe`."""
    fields = {key: value for key, value in description.items() if key != "kind"}
    with torch.random.fork_rng(devices=[]):
        if description["kind"] == "vectors":
            return VectorModel(**fields)
        fields["schedule"] = Schedule(**fields["schedule"])
        return ImageModel(**fields, own_network=network)


def restore(
    description: dict[str, Any],
    weights: dict[str, Tensor],
    alias: files.Alias | None,
    network: NetworkFactory | None,
) -> Any:
    """Build a model and load its weights. It is on the CPU, frozen and in eval mode."""
    model = build(description, network)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        if network is None:
            raise
        raise RevgenError(
            f"The saved weights do not fit the network that {qualified_name(network)} made. Give "
            "the function and arguments that it was trained with. "
            f"{str(error).splitlines()[1].strip()}"
        ) from error
    model.alias = alias
    return model.requires_grad_(False).eval()


def load(
    model: PathLike, device: str | torch.device | None = None, network: NetworkFactory | None = None
) -> Any:
    """Load an `ImageModel` or a `VectorModel`.

    Args:
        model: A run's folder, a folder that `save` wrote, the name of a built-in model, or
            "hf://OWNER/NAME" for a model on the Hugging Face hub.
        device: "cpu" or "cuda". By default a GPU, if there is one.
        network: For a model with a network of your own, the function that builds the network.
    """
    folder, device = files.find(model), choose_device(device)
    with _damaged(folder):
        parts = files.read(folder)
    with _damaged(folder) if network is None else contextlib.nullcontext():
        loaded = restore(*parts, network)  # A user's own code fails with its own traceback.
    return loaded.to(device)


@contextlib.contextmanager
def _damaged(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, LookupError, RuntimeError, SafetensorError) as error:
        if is_out_of_memory(error) or isinstance(error, PermissionError):
            raise
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise RevgenError(f"The model at {folder} is damaged ({cause}). Copy it again.") from error
