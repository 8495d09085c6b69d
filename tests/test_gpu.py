"""What only a GPU can show: `python -m pytest -m gpu`."""

import copy

import pytest
import torch

import revgen
from benchmarks.pixels import as_bytes
from revgen.core import cuda, noise
from revgen.core.mixture import Mixture
from revgen.core.normal import quantile
from revgen.images import sampler
from revgen.images.sampling import Sampling
from revgen.networks import heads
from tests.core.mixtures import assert_inverts, extreme_mixtures, hard_mixtures
from tests.models import levels_apart, perturb, random_images, random_model
from tests.networks.heads import HEAD_CASES, feedback_case, head_case
from tests.training.replays import DATA, fit, poison_batch
from tests.training.runs import before_step, checkpoint, stopped_run

pytestmark = pytest.mark.gpu


def decode_on_gpu(law, z):
    return Mixture(law.log_weight.cuda(), law.mean.cuda(), law.scale.cuda()).decode(z.cuda()).cpu()


@pytest.fixture
def model(trained):
    return copy.deepcopy(trained).cuda()


def test_the_kernels_are_the_default():
    assert cuda.kernels(torch.zeros(1, device="cuda")).__name__ == "revgen.core.kernels"


@pytest.mark.parametrize(("seed", "purpose"), [(0, "sample"), (2**64 - 1, "vary")])
def test_the_gpu_makes_numpys_noise(seed, purpose):
    arguments = seed, noise.streams(purpose, 2**32 - 5, 300), (5, 3, 7, 7)
    assert noise.uniform(*arguments, "cuda").cpu().equal(noise.uniform(*arguments))


def test_the_fused_heads_are_torchs():
    from revgen.networks import kernels

    y, mean, variance, tau, _ = feedback_case(0.3)
    cases = [("mixture_head", head_case(*case)) for case in HEAD_CASES]
    cases += [
        ("feedback", feedback_case(0)),
        ("follow_luma", (y[:, :1], mean, variance, tau, y, y)),
    ]
    for name, case in cases:
        found = getattr(kernels, name)(*(x.cuda() for x in case))
        expected = getattr(heads, name)(*case)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, check_device=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("components", range(1, 9))
def test_the_cdf_of_the_inverse_returns_z(components, dtype):
    law, z = hard_mixtures(components, 50_001, dtype)
    assert_inverts(law, z, decode_on_gpu(law, z))


def test_finite_input_never_gives_nan():
    assert not decode_on_gpu(*extreme_mixtures(torch.float32)).isnan().any()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("exact", [False, True])
def test_a_replay_equals_the_eager_chain_on_new_noise(model, exact, precision):
    sampling = Sampling(exact=exact, precision=precision)
    for seed, label in enumerate(model.classes[:4]):
        z = quantile(noise.uniform(seed, range(16), model.noise_shape(4, exact)).cuda())
        with torch.no_grad():
            eager = as_bytes(sampling.render(model, z, model.condition(label, 16)))
        replayed = model.sample(16, seed=seed, label=label, exact=exact, precision=precision)
        assert levels_apart(replayed, eager) <= 1
    assert sampler.renderer(model, sampling, model.condition(None, 16)).replays == 2


def test_queueing_a_batch_never_waits_for_the_device(model):
    batches = model.batches(800, batch_size=100)
    for _ in range(2):
        next(batches)
    torch.cuda.set_sync_debug_mode("error")  # It lets the wait for an earlier batch's event pass.
    try:
        assert len(list(batches)) == 6
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_the_gpu_draws_the_images_that_the_cpu_draws(model, trained, batch_size):
    assert (
        levels_apart(model.sample(20, first=3, batch_size=batch_size), trained.sample(23)[3:]) <= 1
    )


def test_colour_and_odd_sizes_match_the_cpu():
    model = random_model((3, 13, 20))
    expected = model.sample(5)
    assert levels_apart(model.cuda().sample(5), expected) <= 1


@pytest.mark.parametrize("repair", [0, 0.5])
def test_bands_of_16_bits_are_filled_in_and_enlarged_as_on_the_cpu(repair):
    images = random_images(12, (5, 8, 8)).astype("uint16") * 9
    model = perturb(revgen.ImageModel.for_images(images, [8], repair=repair))

    def results():
        hole = images[0, 0] > 1500
        filled = revgen.inpaint(model, images, hole, batch_size=4)
        return torch.cat([filled.int(), revgen.upscale(model, images[..., :2, :2]).int()])

    expected = results()
    model.cuda()
    assert levels_apart(results(), expected) <= 2


def test_a_graph_follows_changed_and_moved_weights(model):
    before = model.sample(12, batch_size=4)[-4:]
    model.network.tail_head.bias += 1
    changed = model.sample(4, first=8)
    assert levels_apart(changed, before) > 1
    assert levels_apart(model.cpu().cuda().sample(4, first=8), changed) <= 1


def test_a_graph_outlasts_a_fit(model):
    before = model.sample(24, batch_size=8)[:8]
    revgen.train("demo", size=8, max_steps=2).sample(8)
    assert levels_apart(model.sample(8), before) <= 1


def test_sampling_works_without_triton(model, trained, monkeypatch):
    monkeypatch.setattr(cuda, "_load", lambda device: None)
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


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2}], ids=str)
def test_replayed_updates_follow_the_eager_ones(options):
    """The GPU's sums have no fixed order, so the two drift apart a little."""
    replayed, eager = (fit(replay, accelerator="cuda", **options) for replay in (True, False))
    assert min(replayed.replays) >= 20
    torch.testing.assert_close(replayed.losses, eager.losses, rtol=0, atol=0.01)


def test_a_replay_skips_an_update_that_is_not_finite(monkeypatch):
    poison_batch(monkeypatch, 8)
    history = fit(True, accelerator="cuda", precision="bf16-mixed")
    assert history.states[7].equal(history.states[6])
    assert history.states[-1].isfinite().all()


def test_a_resumed_run_replays_and_its_ordinary_steps_never_wait(caplog):
    options = {"accelerator": "cuda", "precision": "bf16-mixed", "previews": 0, "max_steps": 60}
    stopped_run(20, data=DATA, **options)
    modes = {30: "error", 39: "default"}
    watch = [
        before_step(step, lambda *_, mode=mode: torch.cuda.set_sync_debug_mode(mode))
        for step, mode in modes.items()
    ]
    try:
        revgen.train(DATA, resume="run", callbacks=watch, enable_progress_bar=False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert checkpoint("run")["global_step"] == 60
    assert "cannot be used" not in caplog.text


def test_a_recording_that_fails_leaves_the_gpu_usable(monkeypatch, caplog):
    forward = revgen.ImageModel.forward
    monkeypatch.setattr(
        revgen.ImageModel, "forward", lambda m, x, *rest: forward(m, x + 0 * x.sum().item(), *rest)
    )
    assert fit(True, steps=5, accelerator="cuda").states[-1].isfinite().all()
    assert "goes on eagerly" in caplog.text
