"""Small images and models for tests."""

import numpy as np
import torch

import revgen


def random_images(n, shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (n, *shape), dtype=np.uint8)


def random_model(shape, widths=(8, 12), classes=(), **options):
    """An untrained model in which every weight matters. A fresh one starts with many at zero."""
    model = revgen.ImageModel.for_images(
        random_images(32, shape), widths, classes=classes, **options
    ).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight += 0.05 * torch.randn(weight.shape, generator=generator)
    return model


def levels_apart(a, b):
    return int((a.int() - b.int()).abs().max())
