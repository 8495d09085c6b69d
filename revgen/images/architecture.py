"""A model's networks, from the plain values that describe them."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from revgen.errors import RevgenError, check_choice, check_layers, check_number, qualified_name
from revgen.images.loss import OBJECTIVES
from revgen.networks.format_1 import Format1Ladder
from revgen.networks.interface import NetworkFactory, NetworkSpec
from revgen.networks.ladder import Ladder
from revgen.networks.sizes import SIZES, Layers, guide_layers, layers_of

COMPONENTS = 2


def check_architecture(
    size: str | None = None,
    widths: Sequence[int] | None = None,
    components: int = COMPONENTS,
    autoregressive: bool = True,
    objective: str = "samples",
    dropout: float = 0.0,
    network: Any = None,
    repair: float | None = None,
    autoencoder: str | None = None,
) -> None:
    """Refuse a model that cannot be built."""
    if size is not None:
        check_choice("model.size", size, SIZES)
    check_choice("autoregressive", autoregressive, (True, False))
    check_choice("objective", objective, OBJECTIVES)
    check_layers([4] if widths is None else widths, components)
    check_number("model.dropout", dropout, 0, 0.9)
    check_number("model.repair", repair or 0, 0, 1)
    if not isinstance(autoencoder, str | None):
        raise RevgenError(
            f"model.autoencoder={autoencoder!r} is not possible. Give a name or a path."
        )
    if network is not None and (size, widths) != (None, None):
        raise RevgenError(
            "model.size and model.widths are those of revgen's own network. With model.network, "
            "leave them out, or set them to null after a preset."
        )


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
