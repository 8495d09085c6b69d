"""Fine-tuning at another image size or channel count, keeping every weight that still fits.

Levels are matched from the finest, so each layer keeps seeing details of the size in pixels that it
has learned. Channels are matched from the first, which is luma or the first principal axis.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from revgen.errors import RevgenError
from revgen.images.model import ImageModel

CHANNEL_AXES = {"read.weight": 1, "low.weight": 1, "head.weight": 0, "head.bias": 0, "take": 0}
"""By the end of a weight's name, its axis that is laid out as (features, image channels)."""
MOST_ATTENDED = 256
"""Attention follows its level to a larger grid of up to this many positions."""


@torch.no_grad()
def transfer(source: ImageModel, target: ImageModel) -> float:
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
    old, kept = dict(source.named_parameters()), 0
    for name, weight in target.named_parameters():
        if name in old:
            count = _copy(name, old[name], weight, *channels)
            kept += count if name.startswith("network.") else 0
    return kept / sum(weight.numel() for weight in target.network.parameters())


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
