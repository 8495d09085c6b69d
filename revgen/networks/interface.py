"""The interface between a network and the rest of revgen: its inputs and its outputs.

A network is a `torch.nn.Module` whose `forward(inputs)` is a generator. For each group of Haar
coefficients in `inputs.basis.groups()`, it yields the group's index and a `Prediction` of the clean
x_0 there. It is then sent y = x_0 + tau xi for that group, where xi is standard normal, and later
predictions may use it. In training y is the true value (teacher forcing), and in sampling it is
drawn from the prediction. At the end the network returns a `FinalMean`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from revgen.core.walk import Groups
from revgen.networks.basis import Basis

NOTHING_KNOWN = 4
"""The value of `Condition.missing` in a hole. Values 1 to 3 mean upscaling by 2, 4 and 8."""


class NetworkSpec(NamedTuple):
    """What a network must be built for.

    Attributes:
        shape: The shape (C, H, W) of the images, or of the latents.
        classes: The number of classes, not counting the null class.
        components: The number of Gaussians in each mixture.
        autoregressive: Whether a prediction may depend on the y of earlier groups.
        reads_known: Whether training gives it known pixels and small images, as `repair` does.
        given: The number of channels of the paired input image, or 0 if there is none.
    """

    shape: tuple[int, ...]
    classes: int
    components: int
    autoregressive: bool
    reads_known: bool = False
    given: int = 0


class Condition(NamedTuple):
    """What a batch is conditioned on. Each tensor has a row for each image, or one for all.

    Attributes:
        label: The class index, or -1 for the null class, which means unconditional.
        known: What is known of x_0, (N, C, H, W): each pixel's value, or the mean of its block.
        missing: How many of the finest Haar levels are unknown at each pixel, (N, 1, H, W). It is 0
            for a known pixel, k in a block of side 2^k whose mean is known, and NOTHING_KNOWN in a
            hole.
        given: The paired input image, normalised as x_0 is, (N, channels, H, W).
    """

    label: Tensor
    known: Tensor | None = None
    missing: Tensor | None = None
    given: Tensor | None = None


class Hint(NamedTuple):
    """What the condition alone says about one Haar level of x_0, without the noisy image.

    Attributes:
        estimate: An estimate of each coefficient, (4, N, C, rows, columns).
        relative_std: The standard deviation of its error, as a fraction of the band's: near 0 if
            the coefficient is known, and 1 if nothing is. It broadcasts against `estimate`.
        coupling: The regression slope of each detail's error on the low band's error, with the
            shape (3, N, 1, rows, columns). At a hole's edge, both errors come from the same pixels.
        features: Input features for a network, (N, rows, columns, features). They are zero where
            nothing is known.
    """

    estimate: Tensor
    relative_std: Tensor
    coupling: Tensor
    features: Tensor


class Inputs(NamedTuple):
    """The inputs of one network pass, which reverses the diffusion from noise level t down to s.

    Attributes:
        x: The noisy images x_0 + t n, (N, C, H, W). For 8-bit images, x_0 runs from -1 to 1.
        pyramid: Their Haar levels, `basis.pyramid(x)`.
        s, t: The noise levels, (N or 1, 1, 1, 1). s is 0 in the step down to the image.
        tau: The noise level of y, with 1/tau^2 = 1/s^2 - 1/t^2.
        shared: A cache for features of x and t, so that the guide need not compute them again.
        hints: A `Hint` for each Haar level, if there are known pixels or a paired input.
        dropout: In training, the scaled dropout mask (N, network.dropout_size), for a network that
            has that attribute. It is drawn outside the network so that runs are reproducible.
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
        """Detach x in training only, so that gradients through sampling stay exact."""
        return x.detach() if self.is_training else x


class Prediction(NamedTuple):
    """A Gaussian mixture for each coefficient of x_0 in a group.

    Attributes:
        mean: The mean of the whole mixture, (N, channels, rows, columns).
        log_weight: Each component's log weight, (components, N, channels, rows, columns).
        offset: Each component's mean less `mean`, in the shape of `log_weight`.
        variance: Each component's variance, in that shape too.
        weak_mean: Only in format 1: a less accurate mean, which stands in for the guide's.
    """

    mean: Tensor
    log_weight: Tensor
    offset: Tensor
    variance: Tensor
    weak_mean: Tensor | None = None


type FinalMean = Callable[[slice], Tensor]
"""Maps a slice of the batch to the mean of its clean images, given all that the pass has seen."""
type Pass = Groups[Prediction, FinalMean]
type NetworkFactory = Callable[[NetworkSpec], nn.Module]
