"""Learned reversals, against exact ones."""

from pathlib import Path

import pytest
import torch

import revgen
from revgen.cli import main
from revgen.systems import examples, paper
from revgen.systems.distances import sliced_wasserstein
from revgen.systems.mlp import as_table
from tests.vectors import PLANE, F, G, logistic


@pytest.mark.parametrize(
    ("example", "steps"), [(examples.section8, 500), (examples.nonlinear, 1000)]
)
def test_the_learned_cdf_nears_the_exact_one_from_samples_alone(example, steps):
    systems, initial = example()
    learned = revgen.learn_reversal(systems, initial.sample((50_000,)), max_steps=steps)
    (_, x, *_), (u, *_) = revgen.simulate(systems, initial, 2000)
    exact = revgen.exact_reversal(systems[:1], initial)
    v = [
        torch.special.ndtr(chain[0].encode(x, u))
        for chain in (exact, learned, revgen.moment_matched(exact))
    ]
    assert (v[1] - v[0]).abs().quantile(0.99) < 0.02 < (v[2] - v[0]).abs().quantile(0.99)
    assert not list(Path().iterdir())


def test_two_learned_steps_beat_the_best_gaussian_kernel_on_separated_modes():
    ring = examples.ring(2)
    chains = (
        revgen.learn_reversal(*ring, max_steps=300),
        revgen.moment_matched(revgen.exact_reversal(*ring)),
    )
    learned, gaussian = (
        sliced_wasserstein(paper.draw(c), ring.initial.sample((paper.SAMPLES,))) for c in chains
    )
    assert learned < gaussian / 3


def test_a_kept_run_loads_and_its_steps_may_differ_in_their_noise():
    bent = revgen.NonlinearSystem(lambda x, u: x + 0.3 * x.flip(-1).sin() + u, logistic([0], [0.5]))
    systems = [revgen.LinearSystem(F, G), bent]
    chain = revgen.learn_reversal(systems, 1e3 + PLANE.sample((99,)), max_steps=20, out="run")
    model, paths = revgen.load("run"), revgen.simulate(systems, 1e3 + PLANE.sample((9,)))
    z = chain.encode(paths.x[0], paths.u)
    assert [block.shape[1] for block in z] == [2, 1, 2]
    torch.testing.assert_close(model.chain(systems).decode(z), paths.x[0], atol=1e-8, rtol=0)

    terms = [step.log_prob(x, u) for step, x, u in zip(chain, paths.x[1:], paths.u, strict=True)]
    log_prob = sum(terms) + chain.start.log_prob(None, paths.x[-1])
    assert model.loss(as_table(paths), None) == pytest.approx(-float(log_prob.mean()) / 5, rel=1e-4)
    with pytest.raises(revgen.RevgenError, match="systems that it was trained on"):
        model.chain(systems[::-1])
    with pytest.raises(revgen.RevgenError, match=r"must be \(\.\.\., 1\)"):
        model.chain(systems)(torch.rand(3, 5, 2))


def test_the_learned_density_is_the_slope_of_the_learned_cdf():
    step = revgen.learn_reversal([revgen.LinearSystem(F, G)], PLANE, max_steps=30)[0]
    x, u = torch.randn(2, 2, dtype=torch.float64)
    slope = torch.autograd.functional.jacobian(lambda u: torch.special.ndtr(step.encode(x, u)), u)
    assert slope[0, 1] == 0
    torch.testing.assert_close(slope.det().log(), step.log_prob(x, u))


@pytest.mark.parametrize("name", examples.EXAMPLES)
def test_each_experiment_trains_from_the_command_line(name):
    pytest.importorskip("hydra")
    main(["train", f"experiment={name}", "trainer.max_steps=2", "out=run"])
    systems = examples.EXAMPLES[name]().systems
    assert len(revgen.load("run").chain(systems)) == len(systems)
    assert list(Path("run/previews").glob("*.png"))
    with pytest.raises(SystemExit, match="draws no images"):
        main(["sample", "model=run"])
