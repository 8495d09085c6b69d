"""Learned reversals, against exact ones."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from scipy import stats
from torch import distributions as D

import revgen
from revgen.cli import main
from revgen.storage import files
from revgen.systems import examples, paper_figures
from revgen.systems.distances import sliced_wasserstein
from revgen.systems.mlp import as_table
from tests.vectors import NORMAL, PLANE, F, G, column, logistic


def test_the_learned_cdf_nears_the_exact_one_from_samples_alone():
    systems, initial = examples.section8()
    learned = revgen.learn_reversal(systems, initial.sample((50_000,)), max_steps=500)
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
        revgen.learn_reversal(*ring, max_steps=300, batch_size=768),
        revgen.moment_matched(revgen.exact_reversal(*ring)),
    )
    learned, gaussian = (
        sliced_wasserstein(paper_figures.draw(c), ring.initial.sample((paper_figures.SAMPLES,)))
        for c in chains
    )
    assert learned < gaussian / 3


def test_a_kept_run_loads_and_its_steps_may_differ_in_their_noise():
    bent = revgen.NonlinearSystem(lambda x, u: x + 0.3 * x.flip(-1).sin() + u, logistic([0], [0.5]))
    systems = [revgen.LinearSystem(F, G), bent]
    chain = revgen.learn_reversal(systems, 1e3 + PLANE.sample((99,)), max_steps=3, out="run")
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


def test_what_a_user_prints_during_training_is_shown(capsys):
    class Speak(Callback):
        def on_train_batch_end(self, *_):
            print("Mine.")

    revgen.learn_reversal([A], NORMAL, max_steps=2, callbacks=[Speak()], enable_progress_bar=False)
    assert capsys.readouterr().out == "Mine.\n" * 2


def untrained(systems, initial=NORMAL):
    return revgen.PathDataModule(systems, initial).new_model()


A, B = revgen.LinearSystem(0.8, 1), revgen.LinearSystem(0.5, 0.3)


@pytest.mark.parametrize(
    ("systems", "message"),
    [
        ([B, A], "System 0 has another f"),
        ([A, revgen.LinearSystem(0.501, 0.3)], "System 1 has another f"),
        ([A, revgen.LinearSystem(0.5, 0.3, D.Laplace(0, 1))], "System 1 has another noise"),
        ([revgen.LinearSystem(F, G[:, :1]), B], "System 0 has another f"),
    ],
)
def test_a_saved_model_refuses_other_systems_of_the_same_sizes(systems, message):
    model = untrained([A, B])
    files.write(Path("model"), model.describe(), model.state_dict())
    with pytest.raises(revgen.RevgenError, match=message):
        revgen.load("model").chain(systems)


def test_a_model_takes_its_systems_however_they_are_written():
    a = revgen.NonlinearSystem(lambda x, u: u + 0.8 * x, D.Normal(0.0, 1.0))
    model, v = untrained([A, B]), torch.rand(3, 9, 1)
    found = model.chain([a, revgen.LinearSystem(*torch.tensor([0.5, 0.3]))])(v)
    torch.testing.assert_close(found, model.chain([A, B])(v))


def test_redrawing_conditions_the_learned_law_on_what_is_possible():
    system = revgen.NonlinearSystem(lambda x, u: x.tanh() + u, NORMAL)
    step, x_next = untrained([system]).chain([system])[0], column(2).requires_grad_()
    z, other = torch.randn(2, 5000, 1, dtype=torch.float64)
    y = (x_next - step.decode(x_next, other)).detach()
    assert (y.abs() >= 1).double().mean() > 0.15
    x = step.back(x_next, z)
    assert stats.ks_2samp(x.detach()[:, 0], y[y.abs() < 1].atanh()).pvalue > 1e-5
    torch.testing.assert_close(step.back(x_next, z[:50]), x[:50])
    assert torch.autograd.grad(x.sum(), x_next)[0].isfinite().all()
    assert step.back(column(50), z[:5]).abs().max() < 5  # No likely u explains this x_next.


@pytest.mark.parametrize("initial", [D.Exponential(1.0), torch.linspace(0.01, 9, 99)])
def test_even_an_untrained_model_keeps_a_positive_state_positive(initial):
    systems = [revgen.LinearSystem(0.8, 1, D.Exponential(1.0))] * 2
    states = untrained(systems, initial).chain(systems).states(torch.randn(3, 2000, 1))
    assert all(x.min() > 0 for x in states)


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


def test_a_system_trains_without_the_preset_that_sizes_its_network():
    pytest.importorskip("hydra")
    main(["train", "data.name=moons", "trainer.max_steps=1", "previews=0", "out=run"])
    assert revgen.load("run").components == 8


def test_the_held_out_paths_follow_from_the_systems_alone():
    one, other = (revgen.PathDataModule([A], NORMAL, batch_size=n, seed=n) for n in (8, 16))
    assert all(map(torch.equal, one.val_dataloader(), other.val_dataloader()))


def test_a_model_holds_quantiles_of_its_data_and_not_rows():
    noise = torch.distributions.Normal(torch.zeros(2), torch.ones(2))
    rows, system = torch.randn(200, 2), revgen.LinearSystem(torch.eye(2), torch.eye(2), noise)
    kept = revgen.PathDataModule([system], rows).new_model().describe()["witness"]["x"][0]
    assert (torch.cdist(torch.tensor(kept), rows) < 1e-3).sum() < 3  # of 16, by chance
