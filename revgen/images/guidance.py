"""Guidance: each mixture moves away from worse estimates of its mean, and so stays a monotone cdf.

A worse model makes the same kinds of error as the network, only more so. Moving away from it
therefore undoes some of the network's own errors (autoguidance, Karras et al., 2024).
"""

import math
from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from revgen.networks.interface import Finish, Inputs, Pass

PUSH, COOLING = 2.3, 0.025
"""What each unit of guidance beyond 1 adds to `Guidance.push` and to `Guidance.cooling`."""
FINISH_SHARE = 0.25
"""The share of the push that the mean of the image gets. All of it scores far worse on clothes."""
FADE = (0.5, 0.75)
"""The push fades out between these times of the schedule. In heavy noise it only adds contrast."""
FADE_WITHOUT_GUIDE = (0.5, 0.8)


class Guidance(NamedTuple):
    """How one step is guided. The default is not at all.

    Attributes:
        push: The mean moves by this times (mean - the guide's mean), and the mean of the image
            by a share of that. A model of format 1 has its network's weak mean in place of a guide.
        null: It moves by this times (mean - the null class's mean), which takes a second pass.
        cooling: The scales shrink by exp(-cooling), which offsets the spread that the moves add.
    """

    push: float = 0.0
    null: float = 0.0
    cooling: float = 0.0

    @classmethod
    def at(cls, time: float, guidance: float, class_guidance: float, has_guide: bool) -> "Guidance":
        """That of the step which ends at this time of the schedule, for a user's two settings."""
        extra = guidance - 1
        if not has_guide:
            return cls(extra * float(np.interp(time, FADE_WITHOUT_GUIDE, (1, 0))), class_guidance)
        return cls(extra * float(np.interp(time, FADE, (PUSH, 0))), class_guidance, extra * COOLING)

    @property
    def temperature(self) -> float:
        """The factor on the scales."""
        return math.exp(-self.cooling)

    def times(self, share: float) -> "Guidance":
        """A share of this guidance."""
        return Guidance(*(share * field for field in self))


def guided(network: nn.Module, guide: nn.Module | None, inputs: Inputs, how: Guidance) -> Pass:
    """The network's pass, with its means moved. The other passes run beside it, on the same y."""
    own, null = network(inputs), None
    weak = guide(inputs) if guide is not None and how.push else None
    if how.null:
        no_class = inputs.condition._replace(label=torch.full_like(inputs.condition.label, -1))
        null = network(inputs._replace(condition=no_class))
    y: Any = None
    for _ in inputs.basis.groups():
        index, p = own.send(y)
        worse = p.weak_mean if weak is None else weak.send(y)[1].mean
        mean = p.mean if worse is None else p.mean.lerp(worse, -how.push)
        if null is not None:
            mean = mean.add(p.mean - null.send(y)[1].mean, alpha=how.null)
        y = yield index, p._replace(mean=mean)

    def finish(rows: slice) -> Tensor:
        image = _end(own, y)(rows)
        return image if weak is None else image.lerp(_end(weak, y)(rows), -FINISH_SHARE * how.push)

    return finish


def _end(groups: Generator[Any, Tensor, Finish], y: Tensor) -> Finish:
    try:
        groups.send(y)
    except StopIteration as end:
        return end.value
    raise ValueError("A network yielded more groups than inputs.basis.groups() has.")
