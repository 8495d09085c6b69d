"""Networks as a user would write them."""

import torch
from torch import nn

import revgen


class Encoder(nn.Module):
    def __init__(self, channels, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width))
        self.shift = nn.Linear(64, width)

    def forward(self, x, t, embedding):
        return self.layers(x) + self.shift(embedding)[..., None, None]


def with_encoder(spec, width=4):
    return revgen.Ladder(spec, encoder=Encoder(spec.shape[0], width), features=width)


class Gaussians(nn.Module):
    """A whole network: a Gaussian for each coefficient of each class, and the Wiener filter."""

    def __init__(self, spec):
        super().__init__()
        self.log_snr = nn.Parameter(torch.zeros(spec.shape))
        self.means = revgen.ClassEmbedding(spec.classes, spec.shape[0])

    def forward(self, inputs):
        basis, t = inputs.basis, inputs.t
        prior = torch.zeros_like(inputs.x).movedim(1, -1) + self.means(inputs.condition.label)
        gain = (self.log_snr + 2 * (basis.coefficient_std() / t).log()).sigmoid()
        mean = basis.transform(basis.centre + prior.movedim(-1, 1)).lerp(
            basis.transform(inputs.x), gain
        )
        variance, y = (gain * t**2).expand_as(mean), torch.zeros_like(mean)
        for index in basis.groups():
            zero = torch.zeros_like(mean[index])[None]
            y[index] = yield (
                index,
                revgen.Prediction(mean[index], zero, zero, variance[index][None]),
            )
        return lambda rows: basis.inverse(mean.lerp(y, variance / (variance + inputs.tau**2)))[rows]
