import copy
import json
import pickle

import pytest
import torch
from scipy import special, stats

import revgen
from revgen import RevgenError
from revgen.core import inverse, noise
from tests.models import levels_apart, random_model

both_chains = pytest.mark.parametrize("exact", [False, True])


@pytest.fixture(scope="module")
def held_out():
    return torch.tensor(revgen.ImageDataModule("demo", size=12).images.val[:])


@both_chains
def test_reverse_is_a_function_of_v_alone(trained, exact):
    v = torch.rand(6, *trained.noise_shape(4, exact))
    state = torch.get_rng_state()
    images = trained.reverse(v, exact=exact)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(1)
    assert torch.equal(trained.reverse(v, exact=exact), images)
    assert levels_apart(trained.reverse(v.flip(0), exact=exact).flip(0), images) <= 1
    for block in range(1, v.shape[1]):
        changed = v.clone()
        changed[:, block] = 1 - v[:, block]
        assert not torch.equal(trained.reverse(changed, exact=exact), images)


@both_chains
@pytest.mark.parametrize("edge", [0.0, 1.0])
def test_v_may_touch_the_ends_of_the_interval(trained, exact, edge):
    v = torch.rand(2, *trained.noise_shape(4, exact))
    v[0], v[1, :, :, 0, 0] = edge, edge
    assert trained.chain(exact=exact)(v.unbind(1)).isfinite().all()
    assert trained.reverse(v, exact=exact).shape == (2, 1, 12, 12)


@pytest.mark.parametrize("options", [{}, {"exact": True}, {"steps": 7, "guidance": 2}], ids=str)
def test_h_returns_the_v_that_each_step_was_given(trained, options):
    chain = trained.chain(**options)
    x_next = torch.randn(16, *trained.shape)
    for step in reversed(chain):
        v = torch.rand_like(x_next)
        x = step(x_next, v)
        eps = step.system.eps
        u = (x_next - (1 - eps) ** 0.5 * x) / eps**0.5
        assert abs(special.ndtr(step.encode(x_next, u).numpy()) - v.numpy()).max() < 1e-4
        x_next = x


def test_exact_sampling_is_the_unmodified_chain(trained):
    v = torch.rand(4, *trained.noise_shape(3, exact=True))
    chain = trained.chain(3, exact=True)
    x = chain.start.decode(None, torch.special.ndtri(v[:, 0]))
    for k in reversed(range(4)):
        x = chain[k](x, v[:, 4 - k])
    assert chain[0].system.s == 0
    assert (
        levels_apart(
            trained.reverse(v, steps=3, exact=True), (127.5 * (x + 1)).round().clamp(0, 255)
        )
        <= 1
    )


@pytest.mark.parametrize(("options", "passes"), [({}, 4), ({"steps": 2}, 2), ({"exact": True}, 5)])
def test_a_step_is_one_network_pass(options, passes):
    model, calls = random_model((1, 6, 6)), []
    model.network.levels[0].encoder.register_forward_hook(lambda *_: calls.append(1))
    model.sample(2, **options)
    assert len(calls) == passes


def test_a_path_from_real_images_replays_and_its_v_is_near_uniform(trained, held_out):
    x = (held_out + torch.rand(held_out.shape) - 0.5) / 127.5 - 1
    chain = trained.chain(exact=True)
    z = chain.encode(x, torch.randn(5, *x.shape))
    assert max(stats.kstest(block.flatten(), "norm").statistic for block in z) < 0.04
    assert (chain.decode(z) - x).abs().max() * 127.5 < 0.1


@pytest.mark.parametrize("steps", [2, 3, 4, 7, 16])
def test_one_model_serves_many_step_counts(trained, held_out, steps):
    """By distance to held-out images, samples are nearer to real ones than to Gaussian ones."""

    def distance(images):
        return (
            torch.cdist(images.flatten(1).float(), held_out[:300].flatten(1).float()).amin(1).mean()
        )

    real = distance(held_out[300:])
    gaussian = distance(revgen.ImageModel.for_images(held_out, [4]).sample(200))
    assert distance(trained.sample(200, steps=steps)) < (real + gaussian) / 2


@both_chains
@pytest.mark.parametrize(("first", "n", "batch_size"), [(0, 1, 1), (5, 20, 7), (37, 3, 100)])
def test_an_image_depends_on_its_seed_and_number_alone(trained, exact, first, n, batch_size):
    whole = trained.sample(40, seed=2, exact=exact)
    part = trained.sample(n, seed=2, first=first, batch_size=batch_size, exact=exact)
    assert levels_apart(part, whole[first : first + n]) <= 1
    assert levels_apart(part, trained.sample(n, seed=3, first=first, exact=exact)) > 50


def test_sample_is_reverse_of_the_seeds_streams(trained):
    v = noise.uniform(7, range(5), trained.noise_shape())
    assert torch.equal(trained.sample(5, seed=7, label="Bag"), trained.reverse(v, label="Bag"))


def test_batches_hold_nothing_in_proportion_to_n(trained):
    assert torch.equal(next(trained.batches(10**15, batch_size=4)), trained.sample(4))


def test_bfloat16_is_near_float32_and_leaves_the_cdf_in_float32(trained, monkeypatch):
    seen, solve = set(), inverse.solve
    monkeypatch.setattr(inverse, "solve", lambda *a: seen.update(p.dtype for p in a) or solve(*a))
    gap = trained.sample(4, precision="bfloat16").float() - trained.sample(4)
    assert 0 < gap.abs().mean() < 3
    random_model((1, 4, 4), components=2).sample(2, precision="bfloat16")  # One needs no solver.
    assert seen == {torch.float32}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "n=0"),
        ({"steps": 2.5}, "steps=2.5"),
        ({"seed": -1}, "seed=-1"),
        ({"first": -1}, "first=-1"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"guidance": float("nan")}, "guidance=nan"),
        ({"exact": "no"}, "exact='no'"),
        ({"exact": True, "guidance": 2}, "no guidance"),
        ({"precision": "half"}, "float32, bfloat16"),
        ({"stpes": 4}, "Did you mean steps"),
    ],
)
def test_impossible_options_are_refused(trained, options, message):
    with pytest.raises(RevgenError, match=message):
        trained.sample(**{"n": 1, **options})


def test_v_of_the_wrong_shape_is_refused(trained):
    with pytest.raises(RevgenError, match=r"need \(N, 9, 1, 12, 12\)"):
        trained.reverse(torch.rand(2, *trained.noise_shape(4)), steps=8)


def test_a_model_survives_saving_copying_and_pickling():
    model = random_model((3, 5, 8))
    model.save("shoes")
    for twin in (
        revgen.load("shoes", "cpu"),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert torch.equal(twin.sample(3), model.sample(3))


def test_saving_overwrites_nothing(saved_model):
    before = (saved_model / "model.safetensors").read_bytes()
    with pytest.raises(RevgenError, match="not empty"):
        random_model((1, 4, 4)).save(saved_model)
    assert (saved_model / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("name", ["model.json", "model.safetensors"])
def test_a_damaged_model_is_named(saved_model, name):
    (saved_model / name).write_bytes((saved_model / name).read_bytes()[:40])
    with pytest.raises(RevgenError, match="damaged"):
        revgen.load(saved_model)


def test_a_newer_format_asks_for_an_upgrade(saved_model):
    (saved_model / "model.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(RevgenError, match="Upgrade revgen"):
        revgen.load(saved_model)


def test_results_can_be_changed_in_place():
    model = random_model((1, 4, 4))
    for images in model.sample(2), next(model.batches(2)), model.states(2):
        assert not images.zero_().any()
