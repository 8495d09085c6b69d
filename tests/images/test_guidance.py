"""Guidance, against the means of the networks themselves."""

import copy
import math

import pytest
import torch

import revgen
from benchmarks.pixels import as_bytes
from revgen.core.walk import walk
from revgen.images.conditioner import DenoisingStep, StepConstants
from revgen.images.guidance import shifted
from revgen.images.sampling import Defaults
from tests.models import levels_apart, random_model


def first_prediction(model, network, step, x_next):
    inputs = StepConstants.of(step.system, x_next).inputs(
        model.basis, x_next, model.condition(None), None
    )
    return next(network(inputs))[1]


def y_of(step, x_next, z):
    s, t = step.system.s, step.system.t
    u = step.decode(x_next, torch.full_like(x_next, z))
    return x_next * math.hypot(1, t) - u * t**2 / math.sqrt(t**2 - s**2)


@pytest.mark.parametrize(
    ("steps", "k", "share"), [(2, 1, 1), (4, 3, 1), (64, 0, 1), (64, 40, 1 / 8), (64, 63, 1 / 8)]
)
def test_a_step_moves_away_from_the_guide_by_a_limited_number_of_spreads(steps, k, share):
    """A grey pixel is one group, so its law is that of the first prediction."""
    model, x_next = random_model((1, 1, 1), components=1).double(), torch.randn(5, 1, 1, 1).double()
    plain, guided = (model.chain(steps, w, temperature=1)[k] for w in (1, 3))
    own, guide = (first_prediction(model, n, plain, x_next) for n in (model.network, model.guide))
    spread = y_of(plain, x_next, 1) - y_of(plain, x_next, 0)
    unlimited = 6 * (own.mean - guide.mean) / spread
    assert unlimited.abs().min() > 1e-6
    shift = (y_of(guided, x_next, 0) - y_of(plain, x_next, 0)) / spread
    torch.testing.assert_close(shift, share * 2 * 1.4 * torch.atan(unlimited / 1.4).sin())


def test_a_far_off_guide_cannot_push_any_image_past_the_limit():
    gap = torch.randn(3, 2, 4, 4) * torch.tensor([1e-4, 1, 1e4]).view(3, 1, 1, 1)
    shift = shifted(0 * gap, gap, torch.full_like(gap, 4), 1, 0.7)
    torch.testing.assert_close(shift[0], 6 * gap[0])
    assert (shift[2] / 2).square().mean().sqrt() == pytest.approx(0.7)
    assert (shift.square().mean((1, 2, 3)) < 4 * 0.7**2 + 1e-5).all()


def test_temperature_narrows_coarse_groups_and_widens_the_finest_luma():
    model, x_next = random_model((3, 8, 8), components=1).double(), torch.randn(2, 3, 8, 8).double()
    warm, cool = (
        model.chain(guidance=1, temperature=t)[1].conditioner.groups(x_next) for t in (1, 0.8)
    )
    ratios, values = [], None
    for _ in model.basis.groups():
        (_, a), (_, b) = warm.send(values), cool.send(values)
        ratios.append(float((b.scale / a.scale).mean()))
        values = a.mean[0]
    assert ratios[:2] == pytest.approx([0.8, 0.8**0.3])
    assert ratios[-2:] == pytest.approx([0.8**-0.7, 0.8**0.3])


def test_a_models_defaults_are_saved_and_used(tmp_path):
    model = random_model((3, 8, 8))
    model.defaults = Defaults(2, 0.81)
    model.save(tmp_path / "m")
    loaded = revgen.load(tmp_path / "m")
    assert loaded.sample(2).equal(model.sample(2, guidance=2, temperature=0.81))
    assert levels_apart(loaded.sample(2), model.sample(2, guidance=2, temperature=1)) > 1
    # The temperature follows another guidance, so that guidance=1 is the unmodified model.
    for guidance, temperature in (1.5, 0.9), (1, 1):
        both = model.sample(2, guidance=guidance, temperature=temperature)
        assert levels_apart(loaded.sample(2, guidance=guidance), both) <= 1


def test_the_guide_ignores_the_class():
    model = random_model((1, 4, 4), classes=["a", "b"])
    step, x_next = model.chain()[1], torch.randn(1, 1, 4, 4)

    def mean(network, label):
        constants = StepConstants.of(step.system, x_next)
        return next(network(constants.inputs(model.basis, x_next, model.condition(label), None)))[
            1
        ][0]

    assert mean(model.guide, "a").equal(mean(model.guide, "b"))
    assert not mean(model.network, "a").equal(mean(model.network, "b"))


def test_the_last_mean_moves_away_from_the_guides():
    model = random_model((3, 4, 5)).double()
    step, (x_next, z) = model.chain(guidance=1.5)[0], torch.randn(2, 3, 3, 4, 5).double()
    constants = StepConstants.of(step.system, x_next)
    inputs = constants.inputs(model.basis, x_next, model.condition(None), None)
    y = step.conditioner.to_entries(
        inputs.x - model.basis.centre - step.decode(x_next, z) / constants.slope
    )
    own, guide = (
        walk(network(inputs), lambda index, _: y[index])(slice(None))
        for network in (model.network, model.guide)
    )
    assert levels_apart(as_bytes(own), as_bytes(guide)) > 1
    last = DenoisingStep(step.system, step.conditioner)
    torch.testing.assert_close(
        last.back(x_next, z), own + 1.4 * (own.clamp(-1, 1) - guide.clamp(-1, 1))
    )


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
