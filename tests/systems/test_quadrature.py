"""Quadrature on hard densities, against SciPy and against the closed form."""

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from torch import distributions as D

from revgen import (
    LinearSystem,
    NonlinearSystem,
    RevgenError,
    exact_reversal,
    gaussian_mixture,
    simulate,
)
from tests.vectors import NORMAL, PLANE, TWO_MODES, F, G, column, tensor

ZERO, ONE = tensor(0), tensor(1)
LAWS = {
    "normal": (NORMAL, stats.norm()),
    "laplace": (D.Laplace(ZERO + 0.3, ONE), stats.laplace(0.3)),
    "uniform": (D.Uniform(-ONE, 2 * ONE), stats.uniform(-1, 3)),
    "gamma": (D.Gamma(1.5 * ONE, ONE), stats.gamma(1.5)),
    "centred exponential": (
        D.TransformedDistribution(D.Exponential(1.0), D.AffineTransform(-1, 1)),
        stats.expon(-1),
    ),
    "float32 chi2": (D.Chi2(4.0), stats.chi2(4)),
    "student": (D.StudentT(3 * ONE), stats.t(3)),
    "cauchy": (D.Cauchy(ZERO, ONE), stats.cauchy()),
}


@pytest.mark.parametrize(
    ("state", "noise"), [("normal", name) for name in LAWS] + [(name, "student") for name in LAWS]
)
def test_kinks_jumps_and_heavy_tails(state, noise):
    step = exact_reversal([LinearSystem(1, 1, LAWS[noise][0])], LAWS[state][0], quadrature=True)[0]
    x, u = column(1, 2.5), column(0.4, 1.2)

    def mass(x, low, high):
        edges = np.unique(np.clip([low, -1, 0, 0.3, 2, x - 2, x - 0.3, x, x + 1, high], low, high))
        density = lambda u: LAWS[noise][1].pdf(u) * LAWS[state][1].pdf(x - u)  # noqa: E731
        pieces = zip(edges, edges[1:], strict=False)  # noqa: RUF007
        return sum(integrate.quad(density, *ends, epsabs=1e-12, epsrel=1e-12)[0] for ends in pieces)

    pairs = torch.cat([x, u], 1).tolist()
    z = column(*(stats.norm.ppf(mass(x, -np.inf, u) / mass(x, -np.inf, np.inf)) for x, u in pairs))
    torch.testing.assert_close(step.encode(x, u), z, atol=1e-8, rtol=0)
    torch.testing.assert_close(step.decode(x, z), u, atol=1e-7, rtol=0)


@pytest.mark.parametrize(
    ("system", "initial"),
    [
        (LinearSystem(1, 1), gaussian_mixture([1, 1], [0, 1.234], [1, 1e-6])),
        (LinearSystem(1, 1), gaussian_mixture([1, 1, 1], [-2, 0.1, 3], [1e-8, 1e-8, 1e-6])),
        (
            LinearSystem(1, 1, gaussian_mixture([99, 1], [0, 300], [1, 1])),
            gaussian_mixture([1, 1], [0, 300], [1, 1]),
        ),
        (
            LinearSystem(1, 1, gaussian_mixture([95, 5], [0, 50], [1, 0.01])),
            gaussian_mixture([1], [0], [625]),
        ),
        (
            LinearSystem(1, 1, gaussian_mixture([1, 1e-4], [0, 6], [1, 1e-4])),
            gaussian_mixture([1], [0], [25]),
        ),
        (LinearSystem.diffusion(1 - 1e-6), TWO_MODES),
        (LinearSystem.diffusion(1e-8), TWO_MODES),
        (
            LinearSystem(1, 1e4, gaussian_mixture([1], [50], [1e-4])),
            gaussian_mixture([1], [1e5], [1e4]),
        ),
    ],
    ids=[
        "spike on a slab",
        "spikes",
        "far modes",
        "far spike",
        "rare spike",
        "long step",
        "short step",
        "other units",
    ],
)
def test_no_mode_is_missed(system, initial):
    closed, step = (exact_reversal([system], initial, quadrature=q)[0] for q in (False, True))
    (_, x), (u,) = simulate([system], initial, 150)
    z = closed.encode(x, u)
    torch.testing.assert_close(step.encode(x, u), z, atol=1e-7, rtol=0)
    torch.testing.assert_close(closed.encode(x, step.decode(x, z)), z, atol=1e-7, rtol=0)


@pytest.mark.parametrize("tolerance", [1e-3, 1e-6, 1e-9])
@pytest.mark.parametrize("steps", [1, 4])
def test_the_error_estimate_covers_the_error_and_follows_the_tolerance(tolerance, steps):
    systems = [LinearSystem(0.9, 0.5, TWO_MODES)] * steps
    step = exact_reversal(systems, TWO_MODES, quadrature=True, tolerance=tolerance)[-1]
    x, u = (path[-1] for path in simulate(systems, TWO_MODES, 200))
    error = (step.encode(x, u) - exact_reversal(systems, TWO_MODES)[-1].encode(x, u)).abs()
    estimate = step.conditioner.error(x, u)
    assert (error <= estimate).all()
    assert estimate.max() < 3 * steps * tolerance


def test_rows_that_share_their_x_next_get_what_they_get_apart():
    step = exact_reversal([LinearSystem(F, G)], PLANE, quadrature=True, tolerance=1e-7)[0]
    truth = exact_reversal([LinearSystem(F, G)], PLANE)[0]
    x = tensor([[0.1, 0.6]] * 3 + [[2, -1]] + [[-1, 0]] * 2)
    u = 2 * torch.randn(6, 2, dtype=torch.float64)
    torch.testing.assert_close(step.encode(x, u), truth.encode(x, u), atol=1e-6, rtol=0)


def test_a_state_in_the_plane_is_carried_over_steps():
    systems = [LinearSystem(F, G[:, :1])] * 2
    closed, chain = (
        exact_reversal(systems, PLANE, quadrature=q, tolerance=1e-6) for q in (False, True)
    )
    x, u = (path[-1] for path in simulate(systems, PLANE, 50))
    torch.testing.assert_close(chain[1].encode(x, u), closed[1].encode(x, u), atol=1e-5, rtol=0)


def test_an_f_that_does_not_reach_every_state_is_undone_where_it_can_be():
    system = NonlinearSystem(lambda x, u: 4 * (x / 4).tanh() + u, NORMAL)
    (x_0, x), (u,) = simulate([system], NORMAL, 2000)
    torch.testing.assert_close(system.undo(x, u), x_0)
    with pytest.raises(RevgenError, match="No x solves"):
        system.undo(column(9), column(0))


@pytest.mark.parametrize("weight", [0.1, 1e-5])
def test_a_distant_mode_of_the_state_is_kept(weight):
    initial, v = (
        gaussian_mixture([1, weight], [0, 20], [0.09, 0.09]),
        [[1 - weight / 2], [0.5], [0.5]],
    )
    closed, found = (
        exact_reversal([LinearSystem(1, 0.3)] * 2, initial, quadrature=q)(v) for q in (False, True)
    )
    assert closed > 19
    torch.testing.assert_close(found, closed, atol=1e-4, rtol=0)


def test_gumbel_noise_in_the_plane_is_two_scalar_steps():
    def z(n):
        zero, (x, u) = torch.zeros(n), tensor([[0.3, -0.5], [0.4, -0.2]]).view(2, -1, n)
        system = LinearSystem(torch.eye(n), torch.eye(n), D.Gumbel(zero, 1))
        return exact_reversal([system], D.Normal(zero, 1))[0].encode(x, u)

    torch.testing.assert_close(z(2).flatten(), z(1).flatten())


def test_cauchy_steps_have_the_cauchy_law_however_far_out():
    """The scales of Cauchy laws add. Beyond 1e6 the state's table has ended."""
    cauchy, x = LAWS["cauchy"][0], column(0.3, -40, 3e3, -2e5, 1e8)
    step = exact_reversal([LinearSystem(0.8, 1, cauchy)] * 2, cauchy)[1]
    error = step.conditioner.log_marginal(x) - tensor(stats.cauchy(0, 2.44).logpdf(x[:, 0]))
    assert (error.abs() < tensor([1e-8, 1e-8, 1e-8, 1e-6, 1e-5])).all()
    # Far out, the state made the jump in the share 1.44 / 2.44 of the paths, and u is small.
    v = torch.special.ndtr(step.encode(x, x / 2))[[2, 4]]
    torch.testing.assert_close(v, column(1.44, 1.44) / 2.44, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("system", "initial", "law", "x"),
    [
        (
            NonlinearSystem(lambda x, u: x * (0.2 * u).exp(), NORMAL),
            D.LogNormal(ZERO, ONE),
            stats.lognorm(1.12**0.5),
            [1e-3, 0.5, 2, 300],
        ),
        (
            LinearSystem(1, 1, D.Exponential(ONE)),
            D.Gamma(0.75 * ONE, ONE),
            stats.gamma(3.75),
            [1e-4, 0.5, 40],
        ),
        (
            LinearSystem(1, 1, D.Uniform(ZERO, ONE)),
            D.Uniform(ZERO, ONE),
            stats.irwinhall(4),
            [0.01, 1, 2.3, 3.99],
        ),
    ],
    ids=["lognormal", "gamma", "uniform"],
)
def test_a_bounded_state_is_carried_over_steps(system, initial, law, x):
    found = exact_reversal([system] * 3, initial)[2].conditioner.log_marginal(column(*x))
    torch.testing.assert_close(found, tensor(law.logpdf(x)), atol=1e-8, rtol=0)


def moving(*values):
    return column(*values).requires_grad_()


def step_of(state, noise, steps=1):
    return exact_reversal([LinearSystem(1, 1, noise)] * steps, state, quadrature=True)[-1]


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (
            lambda: step_of(NORMAL, LAWS["uniform"][0]).encode(column(0), column(3)),
            "outside the support",
        ),
        (lambda: step_of(*[LAWS["uniform"][0]] * 2).encode(column(9), column(0)), "No u leads"),
        (lambda: step_of(D.Exponential(1.0), NORMAL).encode(moving(0.6), column(0.3)), "jumps"),
        (lambda: step_of(D.Uniform(0, 1), NORMAL).decode(moving(0.6), column(0.3)), "jumps"),
        (lambda: step_of(NORMAL, NORMAL, 2).encode(column(60), column(20)), "too far out"),
        (lambda: step_of(NORMAL, NORMAL, 2).decode(column(0), column(30)), "too far out"),
        (
            lambda: step_of(*[LAWS["cauchy"][0]] * 2).conditioner.cumulant(column(0), column(1)),
            "heavy-tailed",
        ),
    ],
)
def test_what_cannot_be_computed_is_refused(ask, message):
    with pytest.raises(RevgenError, match=message):
        ask()
