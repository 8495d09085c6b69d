"""What only a GPU can show: `python -m pytest -m gpu`."""

import copy

import pytest
import torch

import revgen
from revgen.core import cuda, noise
from revgen.core.mixture import Mixture
from revgen.core.normal import quantile
from revgen.images.sampling import Sampling
from tests.core.mixtures import assert_inverts, extreme_mixtures, hard_mixtures
from tests.models import levels_apart, random_model

pytestmark = pytest.mark.gpu


def decode_on_gpu(law, z):
    return Mixture(law.log_weight.cuda(), law.mean.cuda(), law.scale.cuda()).decode(z.cuda()).cpu()


@pytest.fixture
def model(trained):
    return copy.deepcopy(trained).cuda()


def test_the_kernel_is_the_default():
    assert cuda.solver(torch.zeros(1, device="cuda")).__module__ == "revgen.core.kernel"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("components", range(1, 9))
def test_the_cdf_of_the_inverse_returns_z(components, dtype):
    law, z = hard_mixtures(components, 50_001, dtype)
    assert_inverts(law, z, decode_on_gpu(law, z))


def test_finite_input_never_gives_nan():
    assert not decode_on_gpu(*extreme_mixtures(torch.float32)).isnan().any()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("exact", [False, True])
def test_a_replay_equals_the_eager_chain_on_new_noise(model, exact, precision, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(g) or replay(g))
    for seed in range(2):
        z = quantile(noise.uniform(seed, range(16), model.noise_shape(4, exact)).cuda())
        eager = 127.5 * (1 + model.render(z, Sampling(exact=exact, precision=precision)))
        replayed = model.sample(16, seed=seed, exact=exact, precision=precision)
        assert levels_apart(replayed, eager.round().clamp(0, 255).cpu()) <= 1
    assert len(replays) == 2
    assert replays[0] is replays[1]


@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_the_gpu_draws_the_images_that_the_cpu_draws(model, trained, batch_size):
    assert (
        levels_apart(model.sample(20, first=3, batch_size=batch_size), trained.sample(23)[3:]) <= 1
    )


def test_colour_and_odd_sizes_match_the_cpu():
    model = random_model((3, 13, 20))
    expected = model.sample(5)
    assert levels_apart(model.cuda().sample(5), expected) <= 1


def test_a_graph_follows_changed_and_moved_weights(model):
    before = model.sample(4)
    model.ladder.tail_head.bias += 1
    changed = model.sample(4)
    assert levels_apart(changed, before) > 1
    assert levels_apart(model.cpu().cuda().sample(4), changed) <= 1


def test_a_graph_outlasts_a_fit(model):
    before = model.sample(8)
    revgen.train("demo", size=8, max_steps=2).sample(8)
    assert model.sample(8).equal(before)


def test_sampling_works_without_triton(model, trained, monkeypatch):
    monkeypatch.setattr(cuda, "_kernel", lambda device: None)
    assert levels_apart(model.sample(8), trained.sample(8)) <= 1


def test_memory_does_not_grow_with_n(model):
    peaks = []
    for n in 1000, 1000, 50_000:  # The first call records the graph.
        torch.cuda.reset_peak_memory_stats()
        model.sample(n, batch_size=500)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[2] <= 1.05 * peaks[1]


def test_training_chooses_the_gpu_and_bfloat16(capsys):
    assert revgen.train("demo", size=8, max_steps=20).device.type == "cuda"
    assert "cuda in precision bf16-mixed" in capsys.readouterr().out
