from math import inf

import pytest
import torch
from scipy import stats

import revgen
from revgen.core.diffusion import Schedule
from revgen.images.loss import OBJECTIVES, clipped_error, steps_of
from revgen.networks import blocks, haar, heads
from revgen.networks.format_1 import DepthwiseConv
from revgen.networks.sizes import SIZES, size_for
from tests.models import perturb, random_images, random_model


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 4, 4), (1, 5, 3), (3, 3, 4), (3, 1, 5)], ids=str)
@pytest.mark.parametrize("k", [0, 2])
def test_h_is_triangular_and_its_determinant_is_the_density(shape, k):
    """Theorem 4. A group that saw its own values, or later ones, would break this."""
    step = random_model(shape).double().chain(2, exact=True)[k]
    x_next = torch.randn(1, *shape, dtype=torch.float64)
    z = torch.randn_like(x_next)
    u, size = step.decode(x_next, z), z.numel()
    nudges = 1e-6 * haar.inverse(torch.eye(size, dtype=torch.float64).view(size, *shape))
    ahead, behind = (step.encode(x_next.expand_as(nudges), u + s * nudges) for s in (1, -1))
    jacobian = (ahead - behind).flatten(1) / 2e-6

    assert (jacobian.diag() > 0).all()
    log_density = stats.norm.logpdf(z).sum() + jacobian.slogdet().logabsdet
    assert step.log_prob(x_next, u).item() == pytest.approx(log_density.item(), abs=1e-5)
    if size > 1:  # Later groups do see earlier ones.
        assert (jacobian - jacobian.diag().diag()).abs().max() > 1e-4


def test_a_gaussian_ladder_reverses_gaussian_data_exactly():
    """With one component and no smooth image, the ladder is the Wiener filter of each band."""
    shape, n = (3, 4, 6), 20_000
    pixels = (torch.randn(n, *shape) * 20 + torch.randn(n, 3, 1, 1) * 15 + 140).round().byte()
    model = revgen.ImageModel.for_images(pixels, [4], components=1).requires_grad_(False)
    for rung in (rung for level in model.network.levels for rung in level.rungs):
        rung.head.bias.view(-1, 3)[2] = -1
    x = model.chain(2, exact=True)(torch.rand(4, n, *shape))
    drawn, true = haar.transform(x), haar.transform(pixels / 127.5 - 1)
    for band in [(0, 0, 0), (1, 0, 0), (0, slice(2, 4), slice(3, 6)), (2, slice(2, 4), slice(3))]:
        a, b = drawn[(..., *band)], true[(..., *band)]
        assert a.std().item() == pytest.approx(b.std().item(), rel=0.03)
        assert a.mean().item() == pytest.approx(b.mean().item(), abs=0.05 * b.std().item())


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 100, 100), (3, 20, 45), (1, 2, 33)], ids=str)
def test_any_size_trains_every_weight_and_samples(shape):
    model = random_model(shape).requires_grad_(True)
    inputs = model.loss_inputs(torch.tensor(random_images(16, shape)), None)
    (model(*inputs) + model(*inputs, of_guide=True)).backward()
    for name, weight in model.named_parameters():
        assert weight.grad.isfinite().all(), name
        assert weight.grad.any(), name
    assert model.sample(2).shape == (2, *shape)


@pytest.mark.parametrize("value", [0, 77, 255])
def test_constant_bands_do_no_harm(value):
    images = torch.full((4, 3, 8, 8), value, dtype=torch.uint8)
    model = revgen.ImageModel.for_images(images, [8])
    assert model.loss(images, torch.Generator().manual_seed(0)).isfinite()
    assert (model.sample(4).float() - value).abs().mean() < 2


def test_statistics_come_from_the_whole_set_even_if_it_is_sorted():
    images = torch.cat([torch.full((10_000, 1, 32, 32), v, dtype=torch.uint8) for v in (0, 255)])
    assert revgen.ImageModel.for_images(images, [4]).basis.centre.abs() < 0.1


@pytest.mark.parametrize("side", [8, 128])
def test_the_highest_level_drowns_the_widest_band(side):
    images = torch.randint(256, (16, 3, 1, 1), dtype=torch.uint8).expand(-1, -1, side, side)
    widest = haar.transform(images / 127.5 - 1).std(0).max()
    assert revgen.ImageModel.for_images(images, [4]).schedule.highest > 10 * widest


def test_the_textbook_kernel_is_gaussian_with_independent_entries():
    model = random_model((3, 3, 4), components=1, autoregressive=False).double()
    step, (x_next, z) = model.chain(2)[0], torch.randn(2, 1, 3, 3, 4, dtype=torch.float64)
    mean, unit = (haar.transform(step.decode(x_next, torch.full_like(z, c))) for c in (0, 1))
    torch.testing.assert_close(haar.transform(step.decode(x_next, z)), mean + (unit - mean) * z)


def test_one_wild_draw_cannot_widen_all_the_later_ones(monkeypatch):
    step = random_model((3, 16, 16)).chain(guidance=1)[-1]
    x_next, z = torch.randn(2, 8, 3, 16, 16)
    z[:, :, 0, 0] = 30
    assert step.back(x_next, z).abs().max() < 20
    monkeypatch.setattr(heads, "FEATURE_LIMIT", float("inf"))
    assert not step.back(x_next, z).abs().max() < 200


def test_only_overshooting_a_saturated_pixel_is_free():
    mean, x_0 = torch.tensor([[1.5, 0.5, -1.5, -1.5, 1.5], [1, 1, -1, 1, 0.5]])
    assert clipped_error(mean, x_0).tolist() == [0, -0.5, 0, -2.5, 1]


@pytest.mark.parametrize(("objective", "most"), [("samples", 16), ("likelihood", 32)])
def test_training_covers_every_step_of_every_chain_up_to_the_longest(objective, most):
    schedule = Schedule(0.1, 6, 150)
    drawn = steps_of(torch.rand(3, 100_000), schedule, OBJECTIVES[objective])
    pairs = torch.stack([drawn.s.flatten(), drawn.t.flatten()], 1).unique(dim=0)
    for steps in range(2, most + 1):
        levels = torch.cat([torch.zeros(1), schedule(torch.arange(steps + 1) / steps)])
        for pair in levels.unfold(0, 2, 1):
            assert torch.isclose(pairs, pair, rtol=1e-4).all(1).any(), (steps, pair)


def test_saturation_shows_the_noise_of_black_and_white_pixels_only():
    x_0, t = torch.tensor([[[[-1.0, 1], [0.3, -0.8]]]]), torch.tensor(0.01)
    features = heads.saturation(x_0 + 0.1 * t, t).view(2, 4).T
    expected = torch.tensor([[0.1, -1], [0.1, 1], [0, 0], [0, 0]])
    torch.testing.assert_close(features, expected, atol=2e-3, rtol=0)


def test_the_sizes_run_from_about_one_to_a_hundred_million_weights():
    with torch.device("meta"):
        ladders = [revgen.Ladder(revgen.NetworkSpec((3, 32, 32), 10, 2, True), s) for s in SIZES]
    millions = [sum(p.numel() for p in ladder.parameters()) / 1e6 for ladder in ladders]
    assert millions == pytest.approx([1.3, 4, 15, 40, 100], rel=0.15)


@pytest.mark.parametrize(
    ("data", "device", "minutes", "images", "size"),
    [
        ((50_000, 3, 32, 32), "cpu", 10, inf, "tiny"),
        ((50_000, 3, 32, 32), "cpu", 300, inf, "small"),
        ((50_000, 3, 32, 32), "cuda", 60, inf, "base"),
        ((50_000, 3, 32, 32), "cuda", 10_000, inf, "base"),
        ((50_000, 3, 32, 32), "cuda", 60, 5000, "tiny"),
        ((100, 3, 32, 32), "cuda", 60, inf, "tiny"),
        ((10**6, 3, 32, 32), "cuda", 3000, inf, "large"),
        ((10**6, 3, 128, 128), "cuda", 3000, inf, "base"),
    ],
)
def test_the_size_follows_the_device_the_limits_and_the_data(data, device, minutes, images, size):
    assert size_for(data, device, minutes, images) == size


def test_attention_is_torchs_on_normalised_queries_and_keys():
    layer, h = perturb(blocks.Attention(128)), torch.randn(2, 3, 4, 128)
    rms = lambda x: x / x.square().mean(-1, keepdim=True).sqrt()  # noqa: E731
    q, k, v = layer.qkv(rms(h)).view(2, 12, 3, 2, 64).unbind(2)
    weights = (torch.einsum("nihd,njhd->nhij", rms(q), rms(k)) / 8).softmax(-1)
    mixed = torch.einsum("nhij,njhd->nihd", weights, v).reshape(h.shape)
    torch.testing.assert_close(layer(h), h + layer.out(mixed), atol=1e-4, rtol=0)


def test_dropout_acts_in_training_only_and_on_each_block_apart():
    model, images = (
        random_model((3, 8, 8), dropout=0.25),
        torch.tensor(random_images(64, (3, 8, 8))),
    )
    kept, everything = [], [m for m in model.network.modules() if isinstance(m, blocks.Block)]
    for block in everything:
        block.register_forward_pre_hook(lambda _, arguments: kept.append(arguments[2]))
    model.loss(images, None)
    factors = torch.cat([keep.flatten() for keep in kept])
    assert factors.unique().tolist() == pytest.approx([0, 4 / 3])
    assert factors.mean().item() == pytest.approx(1, abs=0.03)
    assert len({keep[:8].numpy().tobytes() for keep in kept}) == len(everything)
    kept.clear()
    model.sample(2)
    model.eval().loss(images, None)
    assert set(kept) == {None}


def test_the_depthwise_convolution_in_float64_is_torchs():
    layer, h = DepthwiseConv(6).double(), torch.randn(2, 4, 5, 6).double()
    expected = torch.conv2d(h.permute(0, 3, 1, 2), layer.weight, layer.bias, padding=1, groups=6)
    torch.testing.assert_close(layer(h), expected.permute(0, 2, 3, 1))


@pytest.mark.parametrize(("side", "grid"), [(1, (2, 3)), (3, (1, 1)), (3, (4, 7)), (5, (3, 2))])
def test_the_float64_convolution_is_torchs(side, grid):
    layer, h = blocks.Conv(3, 5, side).double(), torch.randn(2, *grid, 3, dtype=torch.float64)
    expected = torch.conv2d(h.movedim(-1, 1), layer.weight, layer.bias, padding=side // 2)
    torch.testing.assert_close(layer(h), expected.movedim(1, -1), rtol=0, atol=1e-13)
