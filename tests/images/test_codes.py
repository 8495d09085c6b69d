"""Codes, the bound on the likelihood, and edits."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

import revgen
from revgen.core import noise
from tests.data.folders import read
from tests.models import levels_apart, random_images, random_model


def test_held_out_images_return_with_every_value_in_batches_of_any_size(trained):
    images = read("demo", size=12).val[torch.arange(200).numpy()]
    z = trained.encode(images, batch_size=64)
    assert z.shape == (200, 6, 1, 12, 12)
    assert trained.decode(z, batch_size=37).equal(torch.tensor(images))
    torch.testing.assert_close(trained.encode(images[70:72], first=70), z[70:72])
    assert (trained.encode(images[:2], seed=1) - z[:2]).abs().mean() > 0.5


@pytest.mark.parametrize("steps", [1, 7])
def test_colour_images_of_a_class_return(steps):
    model, images = (
        random_model((3, 5, 6), classes=["a", "b"]),
        torch.tensor(random_images(9, (3, 5, 6), 1)),
    )
    images[0], images[1] = 0, 255
    z = model.encode(images, steps=steps, label="b")
    assert model.decode(z, label="b").equal(images)
    assert not model.decode(z).equal(images)


@pytest.mark.parametrize("steps", [2, 16])
def test_the_bound_is_the_importance_weight_of_the_path(steps):
    """So P(image) is the mean of 2^-bits over paths, and these probabilities add up to 1."""
    levels = (128 + 12 * torch.randn(4000, 1, 1, 1)).byte()
    model, every_image = revgen.ImageModel.for_images(levels, [8]), torch.arange(256).byte()
    bits = model.bits_per_dim(every_image.repeat(400).view(-1, 1, 1, 1), steps=steps)
    assert float(256 * torch.exp2(-bits.double()).mean()) == pytest.approx(1, abs=0.15)


def test_the_bound_stays_above_a_known_entropy_and_nears_it_with_training():
    chances = torch.tensor(stats.binom.pmf(range(256), 255, [[0.3], [0.6]]).mean(0))
    entropy = stats.entropy(chances, base=2)

    def draw(n):
        return chances.multinomial(2 * n, replacement=True).byte().view(n, 1, 1, 2)

    def gap(model):
        bits = model.bits_per_dim(draw(20_000))
        assert bits.mean() > entropy - 3 * bits.std() / math.sqrt(len(bits))
        return bits.mean() - entropy

    untrained = gap(revgen.ImageModel.for_images(draw(1000), [16]))
    network = {"widths": [32], "components": 3}  # The sum of the two pixels has three modes.
    trained = gap(revgen.train(draw(50_000), **network, batch_size=512, max_steps=1000, previews=0))
    assert trained < 0.15 < 0.5 < untrained


def test_variations_drift_with_their_strength(trained):
    images = torch.tensor(read("demo", size=12).val[torch.arange(32).numpy()])
    drift = [
        (revgen.vary(trained, images, s) - images.float()).abs().mean() for s in (0, 0.3, 0.6, 1)
    ]
    assert drift[0] == 0
    assert drift == sorted(set(drift))
    assert revgen.vary(trained, images, 1).equal(revgen.vary(trained, images.flip(0), 1))


@pytest.mark.parametrize("strength", [0.1, 0.4, 0.5, 0.9])
def test_a_variation_is_the_image_of_a_code_whose_fine_blocks_are_redrawn(strength):
    model, images = random_model((3, 5, 6)), torch.tensor(random_images(3, (3, 5, 6), 1))
    z, count = model.encode(images, seed=2), math.ceil(5 * strength)
    fresh = torch.special.ndtri(noise.uniform(2, noise.streams("vary", 0, 3), z.shape[1:]))
    angle = (5 * strength - count + 1) * math.pi / 2
    for block in [-count] + [0] * (count == 5):
        z[:, block] = z[:, block] * math.cos(angle) + fresh[:, block] * math.sin(angle)
    z[:, 7 - count :] = fresh[:, 7 - count :]
    varied = revgen.vary(model, images, strength, seed=2, guidance=1)
    assert levels_apart(varied, model.decode(z)) <= 1 < levels_apart(varied, images)


def test_a_strip_passes_through_its_images(trained):
    images = trained.sample(3)
    frames = revgen.interpolate(trained, images, 5)
    assert frames[::4].equal(images)
    z = trained.encode(images)
    assert levels_apart(frames[2::4], trained.decode((z[:-1] + z[1:]) / 2**0.5)) <= 1
    steps = frames.float().diff(dim=0).abs().mean((1, 2, 3))
    assert steps[:4].max() < (images[0].float() - images[1]).abs().mean()


@pytest.mark.parametrize("exact", [False, True])
def test_the_states_lead_from_noise_to_the_samples(trained, exact):
    states = trained.states(8, first=3, exact=exact)
    assert states[:, -1].equal(trained.sample(8, first=3, exact=exact))
    gaps = (states.float() - states[:, -1:]).abs().mean((0, 2, 3, 4)).tolist()
    assert gaps == sorted(gaps, reverse=True)
    assert len(gaps) == 6


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model: model.encode(torch.zeros(1, 1, 4, 4)), "must be uint8"),
        (lambda model: model.encode(random_images(1, (1, 5, 5))), "shape"),
        (lambda model: model.encode(["cat.jpg"]), "read_images"),
        (lambda model: revgen.vary(model, Path("cat.jpg")), "read_images"),
        (lambda model: model.bits_per_dim(random_images(0, (1, 4, 4))), "no images"),
        (lambda model: model.decode(torch.zeros(1, 6, 1, 5, 5)), "Codes have the shape"),
        (lambda model: revgen.vary(model, model.sample(1), 2), "strength=2"),
        (lambda model: revgen.interpolate(model, model.sample(1)), "two images or more"),
    ],
)
def test_a_mistake_names_its_cause(mistake, message):
    with pytest.raises(revgen.RevgenError, match=message):
        mistake(random_model((1, 4, 4)))


@pytest.mark.gpu
def test_codes_from_a_gpu_decode_on_the_cpu():
    model, images = random_model((3, 12, 12)), torch.tensor(random_images(64, (3, 12, 12), 1))
    z = model.cuda().encode(images)
    assert model.cpu().decode(z).equal(images)


def test_the_models_own_chain_takes_its_codes_and_numpys_numbers():
    model, images = random_model((1, 4, 4)), torch.tensor(random_images(2, (1, 4, 4)))
    x = model.chain(exact=True).decode(model.encode(images, first=np.int64(3)).unbind(1))
    assert (127.5 * (x + 1) - images).abs().max() < 0.5
