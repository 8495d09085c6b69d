"""What a network is given, and what it gives back.

A network is a `torch.nn.Module` whose `forward(inputs)` is a generator. For each group of
Haar coefficients in `inputs.basis.groups()`, it yields the group's index and a `Prediction` of x_0
there. It is then sent y = x_0 + tau xi for that group, where xi is standard normal, and later
predictions may use it. At the end it returns a `Finish`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from revgen.core.walk import Groups
from revgen.networks.basis import Basis

NOTHING_KNOWN = 4
"""The `missing` of a pixel in a hole. Blocks have sides of up to 2^3."""


class NetworkSpec(NamedTuple):
    """What a network must be built for.

    Attributes:
        shape: (C, H, W) of the images.
        classes: How many classes there are, beside the null class.
        components: Gaussians in each mixture.
        autoregressive: Whether a prediction may depend on the y of earlier groups.
        reads_known: Whether it is trained on images of which some part is known.
        given: How many channels the paired image has, if there is one.
    """

    shape: tuple[int, ...]
    classes: int
    components: int
    autoregressive: bool
    reads_known: bool = False
    given: int = 0


class Condition(NamedTuple):
    """What images are conditioned on, as tensors with one row, or with a row for each image.

    Attributes:
        label: The number of the class, or -1 for the null class.
        known: What is known of x_0, (N, C, H, W): each pixel, or the mean of its block.
        missing: How many Haar levels of each pixel are unknown, (N, 1, H, W). It is 0 for a known
            pixel, k in a block of side 2^k whose mean is known, and NOTHING_KNOWN in a hole.
        given: The paired image, rescaled as x_0 is, (N, channels, H, W).
    """

    label: Tensor
    known: Tensor | None = None
    missing: Tensor | None = None
    given: Tensor | None = None


class Hint(NamedTuple):
    """What the condition says of one level's coefficients of x_0, before any noisy image is seen.

    Attributes:
        base: Its guess of each coefficient, (4, N, C, rows, columns).
        share: The spread of its error, as a share of the band's. It broadcasts against `base`.
        spill: How much of the low band's error shows in each band of details, since an error lies
            in the unknown pixels alone, (3, N, 1, rows, columns).
        features: All of it for a network to read, (N, rows, columns, features). They are zero
            where nothing is known.
    """

    base: Tensor
    share: Tensor
    spill: Tensor
    features: Tensor


class Inputs(NamedTuple):
    """The input of one pass, which reverses the diffusion from noise level t down to s.

    Attributes:
        x: The noisy images x_0 + t n, (N, C, H, W), with 8-bit x_0 from -1 to 1.
        pyramid: `basis.pyramid(x)`.
        s, t: The noise levels, (N, 1, 1, 1) or (1, 1, 1, 1). s is 0 in the step down to the image.
        tau: The noise level of y, with 1/tau^2 = 1/s^2 - 1/t^2.
        shared: Where a pass may leave what it computed from x and t, for the guide's pass.
        hints: The known part and the paired image, on each level, if there is either.
        dropout: In training, a factor (N, network.dropout_size) for a network with that attribute
            to put on its channels. A network that draws no noise of its own trains reproducibly.
        is_training: Whether this is the teacher-forced pass of the loss.
    """

    x: Tensor
    pyramid: list[Tensor]
    s: Tensor
    t: Tensor
    tau: Tensor
    condition: Condition
    basis: Basis
    shared: dict[str, Any]
    hints: list[Hint] | None = None
    dropout: Tensor | None = None
    is_training: bool = False

    def stop_gradient(self, x: Tensor) -> Tensor:
        """`x.detach()` in training. Elsewhere x itself, so that samples have exact gradients."""
        return x.detach() if self.is_training else x


class Prediction(NamedTuple):
    """A Gaussian mixture for each coefficient of x_0 in a group (N, channels, rows, columns).

    Attributes:
        mean: The mixture's mean.
        log_weight: Each component's log weight, with the components on a new first axis.
        offset: Each component's mean less the mixture's.
        variance: Each component's variance.
        weak_mean: Only format 1's ladder has this: a worse mean, which stands in for a guide's.
    """

    mean: Tensor
    log_weight: Tensor
    offset: Tensor
    variance: Tensor
    weak_mean: Tensor | None = None


Finish: TypeAlias = Callable[[slice], Tensor]
"""Gives the mean of the image, given all that the pass has seen, for some rows of the batch."""
Pass: TypeAlias = Groups[Prediction, Finish]
NetworkFactory: TypeAlias = Callable[[NetworkSpec], nn.Module]
