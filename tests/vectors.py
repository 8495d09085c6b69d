"""Small systems and laws for tests."""

import torch
from torch import distributions as D

import revgen


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def column(*values):
    return tensor(values)[:, None]


def logistic(loc, scale):
    base = D.Uniform(torch.zeros_like(tensor(loc)), 1)
    return D.TransformedDistribution(
        base, [D.SigmoidTransform().inv, D.AffineTransform(tensor(loc), tensor(scale))]
    )


NORMAL = revgen.gaussian_mixture([1], [0], [1])
TWO_MODES = revgen.gaussian_mixture([0.4, 0.6], [-1.5, 1], [0.36, 0.64])
PLANE = revgen.gaussian_mixture(
    [0.6, 0.4], [[-1.5, 0.5], [1.2, 1]], [[[0.6, 0.2], [0.2, 0.5]], [[0.4, -0.15], [-0.15, 0.9]]]
)
F, G = tensor([[0.9, 0.3], [-0.2, 0.8]]), tensor([[0.7, 0.2], [-0.3, 0.6]])
