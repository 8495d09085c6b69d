"""Adapts a trained model for fine-tuning: to other classes, to repair, or to another shape.

At another image size or channel count, every weight that still fits is kept. Haar levels are
matched from the finest, so each layer keeps seeing details of the size in pixels that it has
learned. Channels are matched from the first, which is luma or the first principal axis.
"""

import copy
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from revgen.errors import RevgenError
from revgen.images import architecture
from revgen.networks import haar
from revgen.networks.blocks import ClassEmbedding

if TYPE_CHECKING:
    from revgen.images.model import ImageModel

CHANNEL_AXES = {"read.weight": 1, "low.weight": 1, "head.weight": 0, "head.bias": 0, "take": 0}
"""By the end of a weight's name, its axis that is laid out as (features, image channels)."""
MOST_ATTENDED = 256
"""Attention follows its level to a larger grid of up to this many positions."""


def set_repair(model: "ImageModel", share: float) -> None:
    """Set `model.repair`, and add the network's inputs for known pixels if it lacks them.

    The new weights start at zero, so the model's predictions do not change until it is trained.
    """
    architecture.check_architecture(repair=share)
    if (share > 0) != model.spec.reads_known:
        if model.architecture["network"]["name"] != "ladder" or not share:
            raise RevgenError(
                "This model's network cannot gain or lose its inputs for known pixels. Leave "
                "out model.repair, or train a new model with it."
            )
        weights, model.spec = model.state_dict(), model.spec._replace(reads_known=True)
        with torch.random.fork_rng(devices=[]):
            model.set_networks(**model.architecture, factory=None)
        for name, new in model.state_dict().items():
            # The features of a paired input come last, so the new columns go before them.
            if name.endswith(".hint") and name in weights:
                weights[name] = F.pad(weights[name], (new.shape[1] - weights[name].shape[1], 0))
        model.load_state_dict(weights, strict=False)
    model.repair = float(share)


def with_classes(model: "ImageModel", classes: Sequence[str]) -> "ImageModel":
    """Return a copy to fine-tune on these classes. A new class starts out as the null class."""
    new = copy.deepcopy(model)
    new.classes, new.spec = tuple(classes), model.spec._replace(classes=len(classes))
    new.frequencies = model.frequencies if new.classes == model.classes else ()
    rows = [model.classes.index(name) if name in model.classes else -1 for name in classes]
    for layer in new.network.modules():
        if isinstance(layer, ClassEmbedding):
            layer.rearrange(rows, model.like)
    return new.unfreeze()


@torch.no_grad()
def transfer(source: "ImageModel", target: "ImageModel") -> float:
    """Give `target`, an untrained model of another shape, the networks of `source`.

    Returns the share of the new network's weights that came from the old one.
    """
    network, guide = (dict(source.architecture[name] or {}) for name in ("network", "guide"))
    if network["name"] != "ladder":
        raise RevgenError(
            f"The network of init only takes images of the shape {source.shape}. Leave out "
            "data.size and data.channels."
        )
    growth = math.prod(target.spec.shape[1:]) / math.prod(source.spec.shape[1:])
    for key in "attention", "decoder_attention":
        network[key] = max(network[key], min(MOST_ATTENDED, round(network[key] * growth)))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        target.set_networks(network, guide, None)
    target.defaults = source.defaults
    channels = source.spec.shape[0], target.spec.shape[0]
    old, kept = _by_band(source), 0
    for name, weight in _by_band(target).items():
        if name in old:
            count = _copy(name, old[name], weight, *channels)
            kept += count if name.startswith("network.") else 0
    return kept / sum(weight.numel() for weight in target.network.parameters())


def _by_band(model: "ImageModel") -> dict[str, Tensor]:
    """The weights, with each rung named by its band. Only the coarsest level has a rung for 0."""
    bands = [list(haar.bands(*size)) for size in model.basis.sizes]

    def by_band(found: re.Match[str]) -> str:
        return f"levels.{found[1]}.bands.{bands[int(found[1])][int(found[2])]}"

    rung = re.compile(r"levels\.(\d+)\.rungs\.(\d+)")
    return {rung.sub(by_band, name): weight for name, weight in model.named_parameters()}


def _copy(name: str, old: Tensor, new: Tensor, old_channels: int, new_channels: int) -> int:
    """Copy as much of a weight as fits, and return the number of values copied."""
    if name.endswith("position"):
        resized = F.interpolate(old.movedim(-1, 0)[None], new.shape[:2], mode="bilinear")
        old = resized[0].movedim(0, -1)
    elif {old.ndim, new.ndim} == {2, 4} and old.shape[2:] + new.shape[2:] == (1, 1):
        old, new = old.flatten(1), new.view(new.shape[:2])  # A linear layer and a 1x1 convolution
    axis = next((axis for end, axis in CHANNEL_AXES.items() if name.endswith(end)), None)
    if axis is not None and old_channels != new_channels:
        if name.endswith(("read.weight", "low.weight")):
            new.zero_()  # New inputs start without an effect.
        old, new = old.unflatten(axis, (-1, old_channels)), new.unflatten(axis, (-1, new_channels))
        shared: Any = tuple(slice(min(pair)) for pair in zip(old.shape, new.shape, strict=True))
        old, new = old[shared], new[shared]
    if old.shape != new.shape:
        return 0
    new.copy_(old)
    return new.numel()
