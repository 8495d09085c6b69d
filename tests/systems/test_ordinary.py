"""Saturating, folded, positive and heavy-tailed systems, against their simulated paths."""

from pathlib import Path

import pytest
import torch
from scipy import stats
from torch import distributions as D

import revgen
from revgen import LinearSystem, NonlinearSystem
from tests.vectors import NORMAL

MIX = revgen.gaussian_mixture([1, 1], [-1, 1], [0.1, 0.1])
CAUCHY = D.Cauchy(0.0, 1.0)
WELL = NonlinearSystem(lambda x, u: x + 0.05 * (x - x**3) + 0.2 * u, NORMAL)
CASES = {
    "saturating": ([NonlinearSystem(lambda x, u: x.tanh() + 0.3 * u, NORMAL)], MIX),
    "double well": ([WELL] * 2, MIX),
    "growth": ([NonlinearSystem(lambda x, u: x * (0.2 * u).exp(), NORMAL)] * 2, D.LogNormal(0, 1)),
    "cauchy noise": ([LinearSystem(0.8, 1, CAUCHY)] * 2, MIX),
    "cauchy state": ([LinearSystem(0.8, 1, CAUCHY)], CAUCHY),
}


def distance_from_paths(chain, name, rows):
    """The largest KS statistic of any state of the chain."""
    systems, initial = CASES[name]
    states = chain.states(torch.randn(len(systems) + 1, rows, 1, dtype=torch.float64))
    truth = reversed(revgen.simulate(systems, initial, 100_000).x)
    return max(
        stats.ks_2samp(x[:, 0], y[:, 0], method="asymp").statistic
        for x, y in zip(states, truth, strict=True)
    )


@pytest.mark.parametrize("name", ["saturating", "growth", "cauchy noise", "cauchy state"])
def test_the_exact_reversal_samples_rightly(name):
    chain = revgen.exact_reversal(*CASES[name])
    assert distance_from_paths(chain, name, 1000) < 0.08  # DKW: 1e-5
    assert revgen.check_whiteness(chain, revgen.simulate(*CASES[name], 500))


def test_the_exact_reversal_keeps_to_the_branch_of_its_paths():
    """x_next is often negative, where Newton's method finds the other root."""
    systems = [NonlinearSystem(lambda x, u: x**2 + u, NORMAL)]
    initial = revgen.gaussian_mixture([1], [1], [0.01])
    (x, x_next), (u,) = paths = revgen.simulate(systems, initial, 500)
    chain = revgen.exact_reversal(systems, initial, tolerance=1e-5)
    torch.testing.assert_close(chain[0].system.undo(x_next, u), x)
    assert revgen.check_whiteness(chain, paths)


@pytest.mark.parametrize("name", ["saturating", "double well"])
def test_the_learned_reversal_samples_rightly(name):
    """Chance adds up to 0.018 (DKW: 1e-5), and an untrained model is off by over 0.05."""
    chain = revgen.learn_reversal(*CASES[name], max_steps=250, batch_size=1024)
    assert distance_from_paths(chain, name, 20_000) < 0.025


def test_paths_that_cross_a_fold_are_refused_before_training():
    with pytest.raises(revgen.RevgenError, match="not invertible in x"):
        revgen.learn_reversal([WELL], NORMAL, max_steps=1, out="run")
    assert not list(Path().iterdir())
