"""The chain is the paper's map: given the true cdf of a known law, it returns that law."""

import itertools

import numpy as np
import pytest
import torch
from scipy import stats

from revgen import RevgenError
from revgen.core.chain import Chain, ReverseStep
from revgen.core.diffusion import Diffusion, Schedule
from revgen.core.mixture import Mixture
from revgen.core.walk import Conditioner

# x_0 in the plane: three round Gaussians, so that the second entry depends on the first.
WEIGHT = torch.tensor([0.2, 0.5, 0.3], dtype=torch.float64).view(3, 1, 1)
MEAN = torch.tensor([[-3.0, 2], [0, -1], [2.5, 2]], dtype=torch.float64).view(3, 1, 2)
STD = torch.tensor([0.3, 0.5, 0.4], dtype=torch.float64).view(3, 1, 1)


def state_law(level):
    return MEAN / (1 + level**2) ** 0.5, ((STD**2 + level**2) / (1 + level**2)).sqrt()


def entry_by_entry(log_weight, mean, scale):
    for i in range(2):
        index = (..., slice(i, i + 1))
        value = yield index, Mixture(log_weight.log_softmax(0), mean[index], scale)
        log_weight = log_weight + torch.distributions.Normal(mean[index], scale).log_prob(value)


class TrueState(Conditioner):
    def __init__(self, level):
        self.level = level

    def groups(self, x_next):
        return entry_by_entry(WEIGHT.log(), *state_law(self.level))


class TrueNoise(Conditioner):
    """u given x_next, by conditioning each component's joint Gaussian."""

    def __init__(self, system):
        self.system = system

    def groups(self, x_next):
        (mean, std), eps = state_law(self.system.t), self.system.eps
        fit = torch.distributions.Normal(mean, std).log_prob(x_next).sum(-1, keepdim=True)
        return entry_by_entry(
            WEIGHT.log() + fit, eps**0.5 * (x_next - mean) / std**2, (1 - eps / std**2).sqrt()
        )


def true_chain(levels):
    systems = [Diffusion(s, t) for s, t in itertools.pairwise(levels)]
    return Chain(tuple(ReverseStep(f, TrueNoise(f)) for f in systems), TrueState(levels[-1]))


@pytest.mark.parametrize("levels", [[0, 50], [0, 1, 50], [0, 0.1, 0.5, 2, 50]], ids=str)
@pytest.mark.parametrize("direction", [(1, 0), (0, 1), (0.6, 0.8), (0.8, -0.6)], ids=str)
def test_the_true_cdf_gives_the_true_law_in_any_number_of_steps(levels, direction):
    x = true_chain(levels)(torch.rand(len(levels), 20_000, 2, dtype=torch.float64))
    direction = torch.tensor(direction, dtype=torch.float64)

    def cdf(values):
        return (WEIGHT[:, 0].numpy() * stats.norm.cdf(values, MEAN @ direction, STD[:, 0])).sum(0)

    # By the DKW inequality, the true law exceeds 0.02 with probability 2e-7.
    assert stats.kstest(x @ direction, cdf).statistic < 0.02


def test_a_forward_path_has_white_noise_and_replays():
    chain, n = true_chain([0, 0.5, 2, 50]), 20_000
    component = torch.multinomial(WEIGHT.flatten(), n, replacement=True)
    x = torch.normal(MEAN[component, 0], STD[component, 0].expand(n, 2))
    z = chain.encode(x, torch.randn(3, n, 2, dtype=torch.float64))

    columns = torch.cat(z, 1)
    assert all(stats.kstest(column, "norm").statistic < 0.02 for column in columns.T)
    assert (columns.T.corrcoef() - torch.eye(8)).abs().max() < 5 / n**0.5
    torch.testing.assert_close(chain.decode(z), x, atol=1e-8, rtol=0)


def test_a_step_has_the_density_that_bayes_gives():
    step = true_chain([0, 0.5, 2])[1]
    x_next, u = torch.randn(2, 10, 2, dtype=torch.float64)

    def log_density(x, level):
        parts = torch.distributions.Normal(*state_law(level)).log_prob(x).sum(-1)
        return (WEIGHT[:, 0].log() + parts).logsumexp(0)

    prior = torch.distributions.Normal(0, 1).log_prob(u).sum(-1) - np.log(1 - step.system.eps)
    bayes = prior + log_density(step.system.undo(x_next, u), 0.5) - log_density(x_next, 2)
    torch.testing.assert_close(step.log_prob(x_next, u), bayes)


def test_the_diffusion_is_process_1_and_keeps_unit_variance():
    system, (x, u) = Diffusion(0.3, 2.0), torch.randn(2, 5, dtype=torch.float64)
    assert 1 - system.eps == pytest.approx(1.09 / 5)  # the ratio of the two levels' abar
    torch.testing.assert_close(system(x, u), (1 - system.eps) ** 0.5 * x + system.eps**0.5 * u)
    torch.testing.assert_close(system.undo(system(x, u), u), x)


def test_the_schedule_rises_from_lowest_to_highest():
    levels = Schedule(0.1, 6, 150)(torch.linspace(0, 1, 257))
    assert levels[[0, -1]].tolist() == pytest.approx([0.1, 150])
    assert (levels.diff() > 0).all()


def test_uniform_noise_becomes_its_normal_quantile_and_stays_finite():
    v = torch.tensor([1e-30, 1e-5, 0.3, 0.5, 0.9, 1 - 2**-24])
    np.testing.assert_allclose(Conditioner.to_normal(v), stats.norm.ppf(v.double()), rtol=1e-6)
    assert Conditioner.to_normal(torch.tensor([0.0, 1.0])).tolist() == pytest.approx(
        [-5.42, 5.42], abs=0.01
    )


@pytest.mark.parametrize("bad", [-0.1, 1.5, float("nan"), 1])
def test_noise_that_is_not_uniform_is_refused(bad):
    with pytest.raises(RevgenError, match="between 0 and 1"):
        Conditioner.to_normal(torch.tensor([bad]))


def test_the_wrong_number_of_blocks_is_refused():
    with pytest.raises(RevgenError, match="takes 2 blocks"):
        true_chain([0, 1])(torch.rand(3, 4, 2))
