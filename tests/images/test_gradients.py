"""`reverse_float`, against `reverse` and against finite differences."""

import pytest
import torch

from tests.models import random_images, random_model

HOLE = torch.zeros(8, 10, dtype=torch.bool).index_fill(1, torch.arange(2, 9), True)
CASES = {
    "guided": {},
    "exact": {"exact": True},
    "class": {"label": "a", "class_guidance": 1},
    "hole": {"known": random_images(1, (3, 8, 10)), "mask": HOLE},
}


@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_it_ends_where_reverse_does(options):
    model = random_model((3, 8, 10), classes=["a"])
    v = torch.rand(3, *model.noise_shape(exact="exact" in options))
    floats = model.reverse_float(v, **options)
    assert (floats.clamp(0, 255) - model.reverse(v, **options)).abs().max() <= 0.501


@pytest.mark.parametrize("components", [1, 2])
@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_its_gradient_is_that_of_finite_differences(options, components):
    model = random_model((3, 8, 10), classes=["a"], components=components).double()
    shape = model.noise_shape(steps=2, exact="exact" in options)
    v = 0.1 + 0.8 * torch.rand(1, *shape, dtype=torch.float64)
    direction, weights = torch.randn_like(v), torch.randn(3, 8, 10)

    def loss(v):
        return (model.reverse_float(v, steps=2, **options) * weights).sum()

    (gradient,) = torch.autograd.grad(loss(v.requires_grad_()), v)
    slope = (loss(v + 1e-7 * direction) - loss(v - 1e-7 * direction)).item() / 2e-7
    assert (gradient * direction).sum().item() == pytest.approx(slope, rel=1e-4)


@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_the_states_end_on_the_sample_too(options):
    model = random_model((3, 8, 10), classes=["a"])
    assert model.states(2, **options)[:, -1].equal(model.sample(2, **options))
