"""Exact chains: their paths, their gradients, and what they refuse."""

import functools
import math

import pytest
import torch
from scipy import stats
from torch import distributions as D

import revgen
from revgen import LinearSystem, NonlinearSystem, RevgenError, exact_reversal, gaussian_mixture
from tests.vectors import NORMAL, PLANE, TWO_MODES, F, G, column, logistic, tensor

BENT = NonlinearSystem(
    lambda x, u: 0.8 * x + 0.3 * x.sin() * u.cos() + 0.7 * u, logistic([0], [0.5])
)


@functools.cache
def shared_reversal(initial, *systems):
    return exact_reversal(systems, initial)


def cdf_of_two_modes(x):
    return 0.4 * stats.norm.cdf(x, -1.5, 0.6) + 0.6 * stats.norm.cdf(x, 1, 0.8)


@pytest.mark.parametrize(
    ("systems", "initial", "paths"),
    [
        ([LinearSystem.diffusion(0.02 + k / 500, 2) for k in range(50)], PLANE, 500),
        ([LinearSystem(F + k / 500, G[:, : 1 + k % 2]) for k in range(50)], PLANE, 500),
        ([LinearSystem(0.9, 0.5, logistic([0], [0.5]))] * 49 + [BENT], TWO_MODES, 4),
    ],
    ids=["diffusion", "time-varying", "nonlinear"],
)
def test_a_path_of_50_steps_replays_from_its_last_state_and_its_z(systems, initial, paths):
    chain, (x, u) = exact_reversal(systems, initial), revgen.simulate(systems, initial, paths)
    state = x[-1]
    for k in reversed(range(50)):
        state = systems[k].undo(state, chain[k].decode(state, chain[k].encode(x[k + 1], u[k])))
        torch.testing.assert_close(state, x[k], atol=1e-8, rtol=0)


@pytest.mark.parametrize(
    "system", [LinearSystem(0.7, 0.8, TWO_MODES), BENT], ids=["closed", "quadrature"]
)
def test_codes_replay(system):
    chain = shared_reversal(TWO_MODES, system, system)
    x, u = revgen.simulate([system] * 2, TWO_MODES, 10)
    torch.testing.assert_close(chain.decode(chain.encode(x[0], u)), x[0], atol=1e-8, rtol=0)


@pytest.mark.parametrize(
    ("systems", "initial"),
    [
        ([LinearSystem(F, G)], PLANE),
        ([BENT] * 2, TWO_MODES),
        (
            [
                NonlinearSystem(
                    lambda x, u: x + 0.3 * x.flip(-1).sin() + u, logistic([0, 0], [0.5, 0.6])
                )
            ],
            PLANE,
        ),
    ],
    ids=["closed", "quadrature", "quadrature-2d"],
)
@pytest.mark.parametrize("method", ["encode", "decode", "log_prob", "__call__"])
def test_gradients_match_finite_differences(systems, initial, method):
    step, n = shared_reversal(initial, *systems)[-1], initial.event_shape[0]
    inputs = [
        (0.2 + 0.6 * torch.rand(1, n, dtype=torch.float64)).requires_grad_() for _ in range(2)
    ]
    assert torch.autograd.gradcheck(
        getattr(step, method), inputs, eps=1e-4, atol=1e-5, fast_mode=True
    )


@pytest.mark.parametrize("system", [LinearSystem(0.8, 1), BENT], ids=["closed", "quadrature"])
def test_batches_broadcast_and_may_be_empty_or_plain_lists(system):
    step = exact_reversal([system], TWO_MODES)[0]
    x, v = torch.randn(3, 1, 1).double(), torch.rand(4, 1).double()
    with torch.inference_mode():
        table = step(x, v)
    assert table.shape == (3, 4, 1)
    torch.testing.assert_close(table[2, 1], step(x[2, 0].tolist(), v[1].numpy()))
    assert step(x[:0], v).shape == (0, 4, 1)
    assert step.log_prob(x, v).shape == (3, 4)
    assert step(x.float(), torch.zeros(1)).isfinite().all()  # torch.rand draws this 0.


def test_uniform_noise_gives_the_initial_law_in_its_own_type():
    x = exact_reversal([LinearSystem(0.7, 0.8, TWO_MODES)] * 2, TWO_MODES)(torch.rand(3, 3000, 1))
    assert x.dtype == torch.float32
    assert stats.kstest(x[:, 0], cdf_of_two_modes).statistic < 0.045  # DKW: 1e-5


def test_functions_that_work_in_place_give_what_others_give():
    found, expected = (
        revgen.simulate([NonlinearSystem(f, NORMAL)] * 3, TWO_MODES, 500)
        for f in (lambda x, u: x.add_(u.mul_(2)), lambda x, u: x + 2 * u)
    )
    torch.testing.assert_close(found, expected)
    step = reversal_of(lambda x, u: x.add_(u.mul_(2)))[0]
    x, u = found.x[1][:5], found.u[0][:5]
    closed = exact_reversal([LinearSystem(1, 2)], TWO_MODES)[0]
    torch.testing.assert_close(step.encode(x, u), closed.encode(x, u))
    revgen.check_whiteness([lambda x, u: u.sub_(x.mul_(0.5))] * 3, found)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("start", [D.Normal(0.0, 1.0), D.Laplace(0.0, 1.0)], ids=str)
def test_a_chain_starts_from_a_torch_distribution(start):
    step, v = scalar_step(), torch.rand(2, 50, 1, dtype=torch.float64)
    found = revgen.Chain([step], start)(v)
    torch.testing.assert_close(found, step(start.icdf(v[0]), v[1]))


def test_simulated_paths_are_independent_of_a_users_draws_from_the_same_seed():
    torch.manual_seed(0)
    x = revgen.simulate([LinearSystem(1, 1)], NORMAL, seed=0).x[0]
    assert not torch.isin(x, NORMAL.sample((len(x),))).any()


def test_a_very_long_step_samples_in_float32_and_under_autocast():
    chain = exact_reversal([revgen.compose([LinearSystem.diffusion(0.1)] * 400)], TWO_MODES)
    with torch.autocast("cpu", torch.bfloat16):
        x = chain(torch.rand(2, 20_000, 1))
    assert x.dtype == torch.float32
    assert stats.kstest(x[:, 0], cdf_of_two_modes).statistic < 0.02


def test_a_subclass_of_a_gaussian_is_not_taken_for_one():
    class Mirrored(D.Normal):
        def sample(self, shape):
            return -super().sample(shape)

        def log_prob(self, x):
            return super().log_prob(-x)

    found, expected = (
        exact_reversal([LinearSystem(1, 1, noise)], TWO_MODES)[0].encode([0.5], [0.2])
        for noise in (Mirrored(tensor(1), tensor(1)), D.Normal(-1, 1))
    )
    torch.testing.assert_close(found, expected)


def test_second_derivatives_are_right_or_refused():
    x, z = (column(value).requires_grad_() for value in (0.6, 0.3))
    step = reversal_of(lambda x, u: x + x**3 + u)[0]
    assert torch.autograd.gradgradcheck(scalar_step().decode, (x, z))
    assert torch.autograd.gradgradcheck(step.conditioner.log_marginal, x, eps=1e-4)
    with pytest.raises(RevgenError, match="first derivatives only"):
        torch.autograd.grad(step.encode(x, z), z, create_graph=True)


def test_gradients_reach_the_parameters_of_f_and_the_noise():
    def z(a):
        return reversal_of(lambda x, u: a * x + 0.3 * x.sin() + u, D.Normal(0, a))[0].encode(
            [0.6], [0.3]
        )

    assert torch.autograd.gradcheck(z, tensor(0.9).requires_grad_(), eps=1e-4)


@pytest.mark.parametrize(
    ("f", "initial"),
    [
        (lambda x, u: (x + u).sinh(), TWO_MODES),
        (lambda x, u: x.sinh() + u + 100, TWO_MODES),
        (lambda x, u: x.log() + u, D.LogNormal(0, 0.5)),
    ],
)
def test_steep_and_partial_functions_are_inverted(f, initial):
    step = reversal_of(f, initial=initial)[0]
    (x, x_next), (u,) = revgen.simulate([step.system], initial, 20)
    torch.testing.assert_close(step.back(x_next, step.encode(x_next, u)), x)


def test_theorem_4_twice_relabels_log_concave_noise():
    """At each x, v rises with u. So the cdf of v given x is the cdf of u, whatever x is."""
    step = exact_reversal([LinearSystem(0.8, 1, logistic([0], [1]))], TWO_MODES)[0]
    u = torch.linspace(-9, 9, 200, dtype=torch.float64)[:, None]
    for x in -2, 0, 2:
        assert (step.encode(0.8 * x + u, u).diff(dim=0) > 0).all()


def test_section_8_has_the_papers_formula():
    a, mu, sigma, (x, u) = 0.8, 3, 0.6, 2 * torch.randn(2, 50, 1, dtype=torch.float64)
    q = sigma**2 + 1
    gamma, s = (-(2 * mu * x - mu**2) / (2 * q)).sigmoid(), sigma / q**0.5
    first, second = (tensor(stats.norm.cdf((u - (x - shift) / q) / s)) for shift in (0, mu))
    v = gamma * first + (1 - gamma) * second
    initial = gaussian_mixture([1, 1], [0, mu / a], [(sigma / a) ** 2] * 2)
    z = exact_reversal([LinearSystem(a, 1)], initial)[0].encode(x, u)
    torch.testing.assert_close(torch.special.log_ndtr(z).exp(), v, atol=0, rtol=1e-10)


def test_h_is_triangular_with_the_density_as_its_determinant():
    step, (x, u) = exact_reversal([LinearSystem(F, G)], PLANE)[0], torch.randn(2, 2).double()
    slope = torch.autograd.functional.jacobian(lambda u: torch.special.ndtr(step.encode(x, u)), u)
    assert slope[0, 1] == 0
    torch.testing.assert_close(slope.det().log(), step.log_prob(x, u))


def test_reverse_noise_may_have_any_marginal():
    systems, laplace = [LinearSystem(0.8, 1)], D.Laplace(*tensor([1, 2]))
    step = revgen.Relabelled(exact_reversal(systems, TWO_MODES)[0], laplace)
    paths = revgen.simulate(systems, TWO_MODES, 3000)
    v = step.h(paths.x[1], paths.u[0])
    assert stats.kstest(v[:, 0], stats.laplace(1, 2).cdf).statistic < 0.045
    assert revgen.check_whiteness([step], paths)
    torch.testing.assert_close(step(paths.x[1], v), paths.x[0])


def test_the_best_gaussian_kernel_has_the_true_moments():
    exact, x = exact_reversal([LinearSystem(F, G)], PLANE), tensor([0.1, 0.6])
    z = torch.randn(200_000, 2, dtype=torch.float64)
    true, matched = exact[0].decode(x, z), revgen.moment_matched(exact[0]).decode(x, z)
    torch.testing.assert_close(matched.mean(0), true.mean(0), atol=0.01, rtol=0)
    torch.testing.assert_close(matched.T.cov(), true.T.cov(), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "law",
    [
        D.Normal(tensor([1, -1]), 2),
        D.Independent(D.Normal(tensor([1, -1]), 2), 1),
        D.MultivariateNormal(torch.tensor([1.0, -1]), 4 * torch.eye(2)),
        D.MixtureSameFamily(
            D.Categorical(tensor([0.3, 0.7])), D.Independent(D.Normal(tensor([[1, -1]] * 2), 2), 1)
        ),
        gaussian_mixture([0, 5], [[9, 9], [1, -1]], [[[4, 0], [0, 4]]] * 2),
    ],
    ids=lambda law: type(law).__name__,
)
def test_every_way_to_write_a_gaussian_has_the_closed_form(law):
    x = torch.randn(5, 2, dtype=torch.float64)
    found = exact_reversal([LinearSystem(F, G, law)], law)[0].conditioner
    expected = stats.multivariate_normal((F + G) @ tensor([1, -1]), 4 * (F @ F.T + G @ G.T))
    assert not hasattr(found, "error")
    torch.testing.assert_close(found.log_marginal(x), tensor(expected.logpdf(x)))


def scalar_step():
    return exact_reversal([LinearSystem(0.8, 1)], TWO_MODES)[0]


def reversal_of(f, noise=NORMAL, initial=TWO_MODES, steps=1):
    return exact_reversal([NonlinearSystem(f, noise)] * steps, initial)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: LinearSystem([[1, 2], [2, 4]], G), "F is singular"),
        (lambda: LinearSystem(torch.tensor([[0.1, 0.3], [0.7, 2.1]]), G), "F is singular"),
        (lambda: LinearSystem(0, 1), "F is singular"),
        (lambda: LinearSystem(F, [[1, 2], [2, 4]]), "2 columns but rank 1"),
        (lambda: LinearSystem(1, [[1, 2]]), "2 columns but rank 1"),
        (lambda: LinearSystem(F, [[1]]), r"shapes \(n, n\) and \(n, m\)"),
        (lambda: LinearSystem(F, G, NORMAL), "noise has 1 entries"),
        (lambda: LinearSystem(float("nan"), 1), "not finite"),
        (lambda: LinearSystem(1, 1, D.Poisson(1.0)), "discrete"),
        (lambda: LinearSystem(1, 1, stats.norm()), "torch distribution"),
        (lambda: LinearSystem.diffusion(1), "strictly between 0"),
        (lambda: LinearSystem.diffusion(0), "strictly between 0"),
        (lambda: gaussian_mixture([1, 1], [0], [1]), "shapes"),
        (lambda: gaussian_mixture([2, -1], [0, 1], [1, 1]), "positive"),
        (lambda: gaussian_mixture([1], [[0, 0]], [[[1, 2], [2, 1]]]), "positive definite"),
        (lambda: gaussian_mixture([1], [[0, 0]], [[[1, 0.5], [0, 1]]]), "symmetric"),
        (lambda: exact_reversal([], NORMAL), "list of LinearSystem"),
        (lambda: exact_reversal([LinearSystem(F, G)], NORMAL), "n=2, but the state has 1"),
        (lambda: exact_reversal([LinearSystem(1, 1)], torch.randn(9, 1)), "torch distribution"),
        (lambda: exact_reversal([LinearSystem(1, 1, TWO_MODES)] * 40, NORMAL), "limit is 65,536"),
        (lambda: scalar_step()(torch.zeros(5), torch.rand(5)), r"must be \(..., 1\)"),
        (lambda: scalar_step()(torch.zeros(5, 1), torch.rand(4, 1)), "do not broadcast"),
        (lambda: scalar_step()(column(float("inf")), column(0.5)), "not finite"),
        *[
            (lambda v=v: scalar_step()(column(0), column(v)), "strictly between")
            for v in (-0.1, 0, 1, 2)
        ],
        (lambda: reversal_of(lambda x, u: x**2 + u), "not invertible in x"),
        (lambda: reversal_of(lambda x, u: x + 2 * x.sin() + u), "not invertible in x"),
        (lambda: reversal_of(lambda x, u: x * u + u), "not invertible in x"),
        (lambda: reversal_of(lambda x, u: x.relu() + u), "not invertible in x"),
        (lambda: reversal_of(lambda x, u: u), "not invertible in x"),
        (lambda: reversal_of(lambda x, u: 2 * x), "df/du has rank 0"),
        (lambda: reversal_of(lambda x, u: (x + u).sum(-1)), "shape of x"),
        (lambda: reversal_of(lambda x, u: x @ torch.ones(1, 1) + u), "f failed.*float64"),
        (lambda: reversal_of(lambda x, u: x.log() + u), "not finite"),
        (lambda: reversal_of(torch.add, *[D.Laplace(torch.zeros(4), 1)] * 2), "up to 3 entries"),
        (
            lambda: reversal_of(torch.add, *[D.Laplace(torch.zeros(3), 1)] * 2, 2),
            "n and m of up to 2",
        ),
        (lambda: revgen.Chain([scalar_step()], PLANE), "start has 2 entries"),
        (lambda: revgen.Chain([scalar_step()], torch.zeros(5, 1)), "start cannot be a Tensor"),
        (lambda: revgen.Chain([LinearSystem(1, 1)], NORMAL), "list of ReverseStep"),
        (lambda: revgen.moment_matched(LinearSystem(1, 1)), "from exact_reversal"),
        (lambda: revgen.Relabelled(reversal_of(torch.add), NORMAL), "one step"),
        (
            lambda: revgen.check_one_curve(reversal_of(torch.add), scalar_step(), G[:, :1]),
            "one step",
        ),
        (lambda: revgen.Relabelled(scalar_step(), PLANE), "must be over scalars"),
        (
            lambda: revgen.Relabelled(scalar_step(), D.Exponential(1))([0], [-1]),
            "outside the support",
        ),
        (lambda: reversal_of(torch.add, D.VonMises(0.0, 1.0)), "integrate to 1"),
        (lambda: exact_reversal([LinearSystem(1e-18, 1)], NORMAL), "nearly singular"),
        (lambda: reversal_of(lambda x, u: math.sin(x) + u), "use torch on batches"),
    ],
)
def test_a_mistake_names_its_cause(mistake, message):
    with pytest.raises(RevgenError, match=message):
        mistake()
