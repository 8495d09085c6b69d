"""A model's networks, from the plain values that describe them."""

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
"""In photographs, less than this share of pixels equal their diagonal neighbour."""


def check_architecture(network: Any = None, **settings: Any) -> None:
    """Refuse `model.` settings that cannot be built."""
    checked = ModelSettings(**settings)
    if network is not None and (checked.size, checked.widths) != (None, None):
        raise RevgenError(
            "model.size and model.widths are those of revgen's own network. With model.network, "
            "leave them out, or set them to null after a preset."
        )


def components_for(sample: Tensor, space: Space, objective: str) -> int:
    """How many Gaussians each mixture needs, for a sample (N, C, H, W) of the data's states.

    On 8-bit photographs, a second Gaussian improves neither samples nor likelihood, and slows
    sampling by a quarter. Flat backgrounds and the heavy tails of measurements need more than one.
    """
    is_flat = (sample[..., 1:, 1:] == sample[..., :-1, :-1]).all(1)
    if space.values.is_bounded and is_flat.float().mean() < MOSTLY_TEXTURED:
        return 1
    return 3 if objective == "likelihood" else 2


def describe_networks(
    shape: Sequence[int], size: str | None, widths: Sequence[int] | None, own: NetworkFactory | None
) -> dict[str, Any]:
    """The descriptions of a new model's network and guide."""
    size = size or "tiny"
    network = {"name": "ladder", "size": size, **layers_of(size, shape, widths).describe()}
    return {
        "network": network if own is None else {"name": "own", "made_by": qualified_name(own)},
        "guide": {"name": "ladder", **guide_layers(network["widths"]).describe()},
    }


def build_network(
    description: dict[str, Any], spec: NetworkSpec, own: NetworkFactory | None = None
) -> nn.Module:
    """The network of a description. A user's own comes from `own`, never from a name in a file."""
    fields = {key: value for key, value in description.items() if key not in ("name", "size")}
    if description["name"] != "own":
        if own is not None:
            raise RevgenError("This model has one of revgen's networks. Leave out network.")
        if description["name"] == "format_1":
            check_layers(fields["widths"], spec.components)
            return Format1Ladder(spec, **fields)
        return Ladder(spec, Layers(**fields))
    if own is None:
        raise RevgenError(
            f"This model has its author's own network, made by {fields['made_by']!r}, and loading "
            "runs no code that a file names. If you have that function, give it with the same "
            "arguments: network= in Python, or model.network._target_= in a command."
        )
    if not callable(own) or isinstance(own, nn.Module):
        raise RevgenError(
            f"network must be a function or a class that builds a network from a NetworkSpec, not "
            f"an instance of {type(own).__name__}."
        )
    if not isinstance(network := own(spec), nn.Module):
        raise RevgenError(
            f"{qualified_name(own)} must return a torch.nn.Module, not {network!r:.40}."
        )
    return network
