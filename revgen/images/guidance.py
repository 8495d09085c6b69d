"""Guidance and temperature, which shift and scale each mixture and so keep it a monotone cdf.

The guide is a much smaller network that ignores the class. It makes the same kinds of error as the
main network, only larger, so moving away from its prediction removes some of those errors
(autoguidance, Karras et al., 2024) and strengthens the class, as classifier-free guidance does.
"""

from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from revgen.core.diffusion import DEFAULT_STEPS
from revgen.core.walk import Groups
from revgen.networks import haar
from revgen.networks.heads import total_variance
from revgen.networks.interface import FinalMean, Inputs, Prediction

PUSH = 6.0
"""A small shift is PUSH (guidance - 1) times the gap between the network's and the guide's mean."""
MEAN_PUSH = 2.8
"""The same factor for the final mean of the image."""
LONG_CHAIN_POWER = 0.75
"""Beyond the default length, each step's guidance falls as the number of steps to this power."""
FORMAT_1_FADE = (0.5, 0.8)
"""The guidance of a format 1 model fades out between these times of the schedule."""


class GroupRule(NamedTuple):
    """How guidance and temperature act on one kind of group of coefficients.

    Attributes:
        limit: In each image, the shift's root mean square stays below (guidance - 1) times this
            many standard deviations. Without a limit, a few images are pushed to garish colours.
        cooling: The group's scales are multiplied by the temperature to this power.
    """

    limit: float
    cooling: float


LUMA_RULES = (GroupRule(1.4, -0.7), GroupRule(0.7, 0.5), GroupRule(0.75, 1.0))
"""A rule for each Haar level, finest first, with the last repeated for all coarser levels.

The finest level widens as the others narrow. That restores the faint texture which the final mean
would smooth away.
"""
CHROMA_RULE = GroupRule(0.35, 0.3)


def rule_of(level: int, channels: slice) -> GroupRule:
    """The rule for a group on this Haar level, with these channels."""
    return CHROMA_RULE if channels.start else LUMA_RULES[min(level, len(LUMA_RULES) - 1)]


class Guidance(NamedTuple):
    """How one step is guided. The default leaves it unchanged.

    Attributes:
        strength: The `guidance` setting less 1.
        class_strength: The mean also moves by this times its gap to the null class's mean, which
            takes a second pass of the network.
        temperature: The factor on the scales of the coarse groups.
    """

    strength: float = 0.0
    class_strength: float = 0.0
    temperature: float = 1.0

    def weakened(self, share: float) -> "Guidance":
        """This guidance, scaled down by a factor from 0 (none) to 1 (unchanged)."""
        return Guidance(share * self.strength, share * self.class_strength, self.temperature**share)

    def for_chain(self, steps: int) -> "Guidance":
        """The guidance of each step but the last, in a chain of this many steps.

        The shifts of successive steps add up, so a chain that is longer than the default would
        overshoot at the same strength.
        """
        share = min(1, DEFAULT_STEPS / steps) ** LONG_CHAIN_POWER
        return self.weakened(share)._replace(class_strength=self.class_strength)

    def for_format_1(self, time: float) -> "Guidance":
        """The guidance of a format 1 model in the step that ends at this time of the schedule."""
        return self._replace(strength=self.strength * float(np.interp(time, FORMAT_1_FADE, (1, 0))))


def guided(
    network: nn.Module,
    guide: nn.Module | None,
    inputs: Inputs,
    guidance: Guidance,
    is_bounded: bool,
) -> Groups[tuple[Prediction, float], FinalMean]:
    """Run one pass of the network, and yield each guided prediction with its temperature.

    The guide and the null-class pass run alongside it, and are sent the same values. `is_bounded`
    says whether the final image will be clipped to the range from -1 to 1.
    """
    main, null = network(inputs), None
    weak = guide(inputs) if guide is not None and guidance.strength else None
    if guidance.class_strength:
        no_class = inputs.condition._replace(label=torch.full_like(inputs.condition.label, -1))
        null = network(inputs._replace(condition=no_class))
    y: Any = None
    tau_squared = inputs.tau**2
    for level, _, channels, _ in haar.groups(inputs.basis.shape):
        rule = rule_of(level, channels)
        index, p = main.send(y)
        mean = p.mean if p.weak_mean is None else p.mean.lerp(p.weak_mean, -guidance.strength)
        if weak is not None:
            variance = total_variance(p.log_weight, p.offset, p.variance, tau_squared)
            gap = mean - weak.send(y)[1].mean
            mean = shifted(mean, gap, variance, guidance.strength, rule.limit)
        if null is not None:
            mean = mean.add(p.mean - null.send(y)[1].mean, alpha=guidance.class_strength)
        y = yield index, (p._replace(mean=mean), guidance.temperature**rule.cooling)

    def final_mean(rows: slice) -> Tensor:
        images = [_end(groups, y)(rows) for groups in (main, weak) if groups is not None]
        if weak is None:
            return images[0]
        # The loss lets both networks overshoot black and white, so ignore their gap beyond those.
        image, weak_image = (x.clamp(-1, 1) if is_bounded else x for x in images)
        return images[0].add(image - weak_image, alpha=MEAN_PUSH * guidance.strength)

    return final_mean


def shifted(mean: Tensor, gap: Tensor, variance: Tensor, strength: float, limit: float) -> Tensor:
    """A group's mean (N, C, rows, columns), moved along `gap` by a limited amount.

    The shift is strength PUSH gap / sqrt(1 + (PUSH size / limit)^2), where size is the root mean
    square of gap / sqrt(variance) in each image.
    """
    squares = variance.addcmul(gap, gap, value=(PUSH / limit) ** 2) / variance
    return mean.addcmul(gap, squares.mean((1, 2, 3), True).rsqrt(), value=strength * PUSH)


def _end(groups: Generator[Any, Tensor, FinalMean], y: Tensor) -> FinalMean:
    """Send a network the values of its last group, and return its `FinalMean`."""
    try:
        groups.send(y)
    except StopIteration as end:
        return end.value
    raise ValueError("A network yielded more groups than inputs.basis.groups() has.")
