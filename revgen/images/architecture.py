"""Chooses the networks of a new model, and builds networks from their entries in model.json."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from revgen.errors import RevgenError, check_layers, qualified_name
from revgen.images.space import Space
from revgen.networks.format_1 import Format1Ladder
from revgen.networks.interface import NetworkFactory, NetworkSpec
from revgen.networks.ladder import Ladder
from revgen.networks.sizes import Layers, guide_layers, layers_of
from revgen.settings import ModelSettings

MOSTLY_TEXTURED = 0.15
"""In photographs, less than this fraction of the pixels equal their diagonal neighbour."""


def check_architecture(network: Any = None, **settings: Any) -> None:
    """Raise an error for `model.` settings that are invalid or contradict each other."""
    checked = ModelSettings(**settings)
    if network is not None and (checked.size, checked.widths) != (None, None):
        raise RevgenError(
            "model.size and model.widths are those of revgen's own network. With model.network, "
            "leave them out, or set them to null after a preset."
        )


def components_for(sample: Tensor, space: Space, objective: str) -> int:
    """Infer the number of Gaussians in each mixture from a sample (N, C, H, W) of the states.

    On 8-bit photographs, a second Gaussian improves neither samples nor likelihood, and slows
    sampling by a quarter. Flat backgrounds and the heavy tails of measurements need more than one.
    """
    is_flat = (sample[..., 1:, 1:] == sample[..., :-1, :-1]).all(1)
    if space.values.is_bounded and is_flat.float().mean() < MOSTLY_TEXTURED:
        return 1
    return 3 if objective == "likelihood" else 2


def describe_networks(
    shape: Sequence[int],
    size: str | None,
    widths: Sequence[int] | None,
    factory: NetworkFactory | None,
) -> dict[str, Any]:
    """The "network" and "guide" entries of model.json for a new model."""
    size = size or "tiny"
    network = {"name": "ladder", "size": size, **layers_of(size, shape, widths).describe()}
    guide = {"name": "ladder", **guide_layers(network["widths"]).describe()}
    if factory is not None:
        network = {"name": "own", "made_by": qualified_name(factory)}
    return {"network": network, "guide": guide}


def build_network(
    description: dict[str, Any], spec: NetworkSpec, factory: NetworkFactory | None = None
) -> nn.Module:
    """Build an untrained network from its entry in model.json.

    A user's own network is built by `factory`. The function that the file names is never imported.
    """
    fields = {key: value for key, value in description.items() if key not in ("name", "size")}
    if description["name"] != "own":
        if factory is not None:
            raise RevgenError("This model has one of revgen's networks. Leave out network.")
        if description["name"] == "format_1":
            check_layers(fields["widths"], spec.components)
            return Format1Ladder(spec, **fields)
        return Ladder(spec, Layers(**fields))
    if factory is None:
        raise RevgenError(
            f"This model has its author's own network, made by {fields['made_by']!r}, and loading "
            "runs no code that a file names. If you have that function, give it with the same "
            "arguments: network= in Python, or model.network._target_= in a command."
        )
    if not callable(factory) or isinstance(factory, nn.Module):
        raise RevgenError(
            f"network must be a function or a class that builds a network from a NetworkSpec, not "
            f"an instance of {type(factory).__name__}."
        )
    if not isinstance(network := factory(spec), nn.Module):
        raise RevgenError(
            f"{qualified_name(factory)} must return a torch.nn.Module, not {network!r:.40}."
        )
    return network
