"""Small images and models for tests."""

import numpy as np
import torch

import revgen


def random_images(n, shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (n, *shape), dtype=np.uint8)


def perturb(model):
    """The model, changed so that every weight matters. A fresh one starts with many at zero."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.requires_grad_(False).parameters():
        weight += 0.05 * torch.randn(weight.shape, generator=generator)
    return model


def random_model(shape, widths=(8, 12), components=2, **options):
    images = random_images(32, shape)
    return perturb(revgen.ImageModel.for_images(images, widths, components, **options))


def levels_apart(a, b):
    return int((a.int() - b.int()).abs().max())
