"""Files of earlier formats, turned into what today's format would hold. The files stay as they are.

Format 2 has several networks, and keeps the statistics of the data outside them. Its models have
any type of pixels and any conditions. Those of format 1 generate only 8-bit images, and their only
condition is a class.
"""

import itertools
import re
from typing import Any

import torch
from torch import Tensor

from revgen.values import Values

Weights = dict[str, Tensor]


def description(old: dict[str, Any], version: int) -> dict[str, Any]:
    """A model's description."""
    new = dict(old)
    if version < 2 and new["kind"] == "images":
        network = {"name": "format_1", "widths": new.pop("widths")}
        new |= {"network": network, "guide": None, "dropout": 0.0, "repair": 0.0}
        white = new.pop("white", 0)
        new |= {"values": Values().describe(), "preparation": {"fit": "crop", "white": white}}
        new |= {"defaults": {"guidance": 1.5, "temperature": 1.0}}
        new |= {"frequencies": [], "given": None, "autoencoder": None}
    return new


def weights(old: Weights, version: int, prefix: str = "") -> Weights:
    """A model's weights, among which `prefix` marks its own."""
    if version >= 2 or f"{prefix}ladder.centre" not in old:
        return old
    renamed = {
        "centre": "basis.centre",
        "spread": "basis.spread",
        "temperature": "last_step_scales",
        "labels": "network.labels.weight",
    }
    new, stds = {}, {}
    for key, value in old.items():
        if (name := key.removeprefix(f"{prefix}ladder.")) == key:
            new[key] = value
        elif level := re.fullmatch(r"levels\.(\d+)\.std", name):
            # Each band filled a quadrant of (C, h, w) with one value.
            stds[int(level[1])] = torch.stack([value[:, i, j] for i in (0, -1) for j in (0, -1)])
        else:
            new[prefix + renamed.get(name, f"network.{name}")] = value
    std = torch.stack([stds[level] for level in sorted(stds)])
    return new | {f"{prefix}basis.std": std[:, :, None, :, None, None]}


def checkpoint(old: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint in today's format.

    The optimiser's state needs no change, since the parameters are still in the same order. A
    checkpoint from a user's own Trainer has no version, no description and no best weights.
    """
    version, new = old.get("format_version", 1), dict(old)
    new["state_dict"] = weights(weights(old["state_dict"], version, "model."), version, "average.")
    if "model" in old:
        new["model"] = description(old["model"], version)
    if old.get("best"):
        new["best"] = old["best"] | {"weights": weights(old["best"]["weights"], version)}
    return new


def components_of(state: Weights) -> int:
    """The number of Gaussians in the `state_dict` of a format 1 checkpoint."""
    return len(state["model.ladder.levels.0.rungs.0.heads.0.layer.bias"]) // 3 - 1


def network_of(state: Weights) -> dict[str, Any] | None:
    """The description of the network in a checkpoint's `state_dict`, if that is of format 1."""
    positions: Any = (state.get(f"model.ladder.levels.{i}.position") for i in itertools.count())
    widths = [p.shape[-1] for p in itertools.takewhile(torch.is_tensor, positions)]
    return {"name": "format_1", "widths": widths} if widths else None
