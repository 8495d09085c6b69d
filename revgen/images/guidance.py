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

WEAK_SHARE, GUIDE_SHARE, COOLING = 0.6, 2.0, 0.1
"""What each unit of guidance beyond 1 adds to the fields of `Guidance`."""
FADE = (0.5, 0.75)
"""The moves fade out between these times of the schedule. In heavy noise they only add contrast."""
FADE_WITHOUT_GUIDE = (0.5, 0.8)


class Guidance(NamedTuple):
    """How one step is guided. The default is not at all.

    Attributes:
        weak: The mean moves by this times (mean - the network's weak mean),
        guide: and by this times (mean - the guide's mean). So does the mean of the image.
        null: It moves by this times (mean - the null class's mean), which takes a second pass.
        cooling: The scales shrink by exp(-cooling), which offsets the spread that the moves add.
    """

    weak: float = 0.0
    guide: float = 0.0
    null: float = 0.0
    cooling: float = 0.0

    @classmethod
    def at(cls, time: float, guidance: float, class_guidance: float, has_guide: bool) -> "Guidance":
        """That of the step which ends at this time of the schedule, for a user's two settings."""
        fade = float(np.interp(time, FADE if has_guide else FADE_WITHOUT_GUIDE, (1, 0)))
        move = (guidance - 1) * fade
        if not has_guide:
            return cls(weak=move, null=class_guidance)
        return cls(WEAK_SHARE * move, GUIDE_SHARE * move, class_guidance, COOLING * (guidance - 1))

    @property
    def temperature(self) -> float:
        """The factor on the scales."""
        return math.exp(-self.cooling)

    def times(self, share: float) -> "Guidance":
        """A share of this guidance."""
        return Guidance(*(share * field for field in self))


def guided(network: nn.Module, guide: nn.Module | None, inputs: Inputs, how: Guidance) -> Pass:
    """The network's pass, with its means moved. The other passes run beside it, on the same y."""
    own, others = network(inputs._replace(guided=how.weak != 0)), []
    if how.null:
        no_class = inputs.condition._replace(label=torch.full_like(inputs.condition.label, -1))
        others.append((how.null, network(inputs._replace(condition=no_class))))
    if how.guide and guide is not None:
        others.append((how.guide, guide(inputs)))
    y: Any = None
    for _ in inputs.basis.groups():
        index, p = own.send(y)
        mean = p.mean if p.weak_mean is None else p.mean.lerp(p.weak_mean, -how.weak)
        for weight, other in others:
            mean = mean.add(p.mean - other.send(y)[1].mean, alpha=weight)
        y = yield index, p._replace(mean=mean)

    def finish(rows: slice) -> Tensor:
        image = _end(own, y)(rows)
        return image.lerp(_end(others[-1][1], y)(rows), -how.guide) if how.guide else image

    return finish


def _end(groups: Generator[Any, Tensor, Finish], y: Tensor) -> Finish:
    try:
        groups.send(y)
    except StopIteration as end:
        return end.value
    raise ValueError("A network yielded more groups than inputs.basis.groups() has.")
