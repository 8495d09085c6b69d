"""Guidance, against the means of the networks themselves."""

import copy
import math

import pytest
import torch

import revgen
from revgen.core.walk import walk
from revgen.images.conditioner import Levels
from revgen.images.pixels import as_bytes
from tests.models import levels_apart, random_model


def first_prediction(model, network, step, x_next):
    inputs = Levels.of(step.system, x_next).inputs(model.basis, x_next, model.condition(None), None)
    return next(network(inputs))[1]


@pytest.mark.parametrize(("k", "fade"), [(0, 1), (5, 0.5), (6, 0), (7, 0)])
def test_a_step_moves_away_from_the_guide_and_narrows(k, fade):
    """A grey pixel is one group, so its law is that of the first prediction."""
    model, x_next = random_model((1, 1, 1), components=1).double(), torch.randn(5, 1, 1, 1).double()
    plain, guided = (model.chain(8, guidance)[k] for guidance in (1, 3))
    own, guide = (first_prediction(model, n, plain, x_next) for n in (model.network, model.guide))
    gap = own.mean - guide.mean
    assert gap.abs().min() > 1e-6

    def y(step, z):
        s, t = step.system.s, step.system.t
        u = step.decode(x_next, torch.full_like(x_next, z))
        return x_next * math.hypot(1, t) - u * t**2 / math.sqrt(t**2 - s**2)

    torch.testing.assert_close(y(guided, 0) - y(plain, 0), 2 * fade * 2.3 * gap)
    spreads = [y(step, 1) - y(step, 0) for step in (guided, plain)]
    torch.testing.assert_close(spreads[0], math.exp(-0.05) * spreads[1])


def test_the_last_mean_moves_away_from_the_guides():
    model = random_model((3, 4, 5)).double()
    step, (x_next, z) = model.chain()[0], torch.randn(2, 3, 3, 4, 5).double()
    levels = Levels.of(step.system, x_next)
    inputs = levels.inputs(model.basis, x_next, model.condition(None), None)
    y = step.conditioner.to_entries(
        inputs.x - model.basis.centre - step.decode(x_next, z) / levels.slope
    )
    own, guide = (
        walk(network(inputs), lambda index, _: y[index])(slice(None))
        for network in (model.network, model.guide)
    )
    assert levels_apart(as_bytes(own), as_bytes(guide)) > 1
    torch.testing.assert_close(step.conditioner.denoise(x_next, z), own + 2.3 / 8 * (own - guide))


def test_the_guide_has_no_part_in_likelihoods_codes_or_unguided_samples(trained):
    other, images = copy.deepcopy(trained), trained.sample(3)
    for weight in other.guide.parameters():
        weight.zero_()
    assert levels_apart(other.sample(3), images) > 1
    assert other.sample(3, guidance=1).equal(trained.sample(3, guidance=1))
    assert other.encode(images).equal(trained.encode(images))
    assert other.bits_per_dim(images).equal(trained.bits_per_dim(images))


def test_a_run_leaves_a_guide_that_has_learned_but_less_than_the_network(trained):
    images = torch.tensor(revgen.ImageDataModule("demo", size=12).images.val[:])
    untrained = revgen.ImageModel.for_images(images, [32])
    inputs = trained.loss_inputs(images, None)
    with torch.no_grad():
        losses = (
            trained(*inputs),
            trained(*inputs, of_guide=True),
            untrained(*inputs, of_guide=True),
        )
    assert losses[0] + 0.01 < losses[1] < losses[2] - 0.01


def test_a_variation_is_guided_as_far_as_it_is_redrawn(trained):
    images = trained.sample(4)

    def effect(strength):
        varied = (revgen.vary(trained, images, strength, guidance=w).float() for w in (1, 3))
        return (next(varied) - next(varied)).abs().mean()

    assert effect(0.21) < 0.2 * effect(0.4)
