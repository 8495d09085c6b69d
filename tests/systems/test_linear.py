"""The paper's results for linear systems."""

import pytest
import torch
from torch.autograd.functional import hessian, jacobian
from torch.testing import assert_close

import revgen
from revgen import LinearSystem, RevgenError, exact_reversal, gaussian_mixture
from tests.vectors import NORMAL, PLANE, TWO_MODES, F, G, tensor

GAUSSIAN = gaussian_mixture([1], [[1, -2]], [[[1.2, 0.4], [0.4, 0.7]]])
EYE = torch.eye(2, dtype=torch.float64)


def test_the_gaussian_reversal_with_means_is_theorem_4_relabelled():
    systems = [LinearSystem(F, G, GAUSSIAN), LinearSystem(F.T, G[:, :1])]
    exact, (x, u) = exact_reversal(systems, GAUSSIAN), revgen.simulate(systems, GAUSSIAN, 20)
    for k, step in enumerate(revgen.gaussian_reversal(systems, GAUSSIAN)):
        v = step.h(x[k + 1], u[k])
        assert_close(step(x[k + 1], v), x[k])
        assert_close(-exact[k].encode(x[k + 1], u[k]) @ torch.linalg.cholesky(step.cov_v).T, v)


@pytest.mark.parametrize("m", [1, 2])
def test_lemma_4_converts_both_ways(m):
    system, (x, u) = LinearSystem(F, G[:, :m]), torch.randn(2, 5, 2, dtype=torch.float64)
    C, D, u = torch.randn(5, m).double(), torch.randn(5, m, m).double(), u[:, :m]
    x_next, v = system(x, u), C - (D @ u[..., None])[..., 0]
    A, B = revgen.affine_model(system, x_next, C, D)
    assert_close(A + (B @ v[..., None])[..., 0], x)
    assert_close(revgen.affine_noise(system, x_next, A, B), (C, D))


@pytest.mark.parametrize("wrong", ["A", "B"])
def test_lemma_4_does_not_fit_a_model_that_leaves_the_reachable_states(wrong):
    system, x_next = LinearSystem(F, G[:, :1]), tensor([1, 2])
    A, B = revgen.affine_model(system, x_next, [0.5], [[2]])
    with pytest.raises(RevgenError, match="range of F"):
        revgen.affine_noise(system, x_next, A + 0.01 * (wrong == "A"), B + 0.01 * (wrong == "B"))


@pytest.mark.parametrize("m", [1, 2])
def test_lemmas_7_and_18_agree_with_the_derivatives_of_the_density(m):
    system, x = LinearSystem(F, G[:, :m]), tensor([0.3, 0.5])
    means, covs = PLANE.component_distribution.mean, PLANE.component_distribution.covariance_matrix
    log_p = gaussian_mixture(
        [0.6, 0.4], means @ F.T, F @ covs @ F.T + system.G @ system.G.T
    ).log_prob
    derivatives = jacobian(log_p, x), hessian(log_p, x)
    moments = exact_reversal([system], PLANE)[0].conditioner.moments(x)
    assert_close(revgen.moments_from_score(system, *derivatives), moments)
    if m == 2:
        assert_close(revgen.score_from_moments(system, *moments), derivatives)


def test_lemma_13_gives_the_cumulants_from_the_density():
    law, (x, t) = (
        exact_reversal([LinearSystem(F, EYE)], PLANE)[0].conditioner,
        torch.randn(2, 9, 2).double(),
    )
    assert_close(
        law.cumulant(x, t), law.log_marginal(x - t) - law.log_marginal(x) + (t * t).sum(1) / 2
    )


def test_theorem_9_the_covariance_tends_to_one_components_along_a_ray():
    law, S = (
        exact_reversal([LinearSystem(EYE, EYE)], PLANE)[0].conditioner,
        PLANE.component_distribution.covariance_matrix[1],
    )
    assert_close(law.moments(tensor([0, 30])).cov, S @ (S + EYE).inverse())
    assert (law.moments(tensor([0, 0])).cov - S @ (S + EYE).inverse()).abs().max() > 0.1


def test_many_steps_of_the_diffusion_are_one():
    one = revgen.compose([LinearSystem.diffusion(eps, 2) for eps in (0.1, 0.2, 0.5)])
    assert_close((one.F, one.G), (0.36**0.5 * EYE, 0.64**0.5 * EYE))


def test_composed_steps_give_the_same_last_state():
    systems, x = (
        [LinearSystem(F, G, GAUSSIAN), LinearSystem(F.T, G[:, :1])] * 2,
        torch.randn(9, 2).double(),
    )
    many, one = (
        exact_reversal(steps, PLANE).start for steps in (systems, [revgen.compose(systems)])
    )
    assert_close(one.log_prob(None, x), many.log_prob(None, x))


def test_composed_noise_keeps_its_rank():
    one = revgen.compose([LinearSystem(EYE, [[1], [2]])] * 3)
    assert_close(one.G @ one.G.T, 3 * tensor([[1, 2], [2, 4]]))
    assert one.G.shape == (2, 1)


def test_the_reverse_of_the_gaussian_reversal_is_the_forward_system():
    state = gaussian_mixture([1], [[0, 0]], [[[1.2, 0.4], [0.4, 0.7]]])
    (back,), (x, u) = (
        revgen.gaussian_reversal([LinearSystem(F, G)], state),
        torch.randn(2, 9, 2).double(),
    )
    laws = [gaussian_mixture([1], [[0, 0]], cov[None]) for cov in (back.cov_v, back.next_cov)]
    (again,) = revgen.gaussian_reversal([LinearSystem(back.A, back.B, laws[0])], laws[1])
    assert_close((again.A, again.B @ again.cov_v @ again.B.T), (F, G @ G.T))
    assert_close(again.h(x, back.h(x @ F.T + u @ G.T, u)), u @ back.cov_v)


def test_a_stationary_system_has_a_stationary_reversal_that_forgets_as_fast():
    S = torch.linalg.solve(torch.eye(4) - F.kron(F), (G @ G.T).flatten()).view(1, 2, 2)
    first, *_, last = revgen.gaussian_reversal(
        [LinearSystem(F, G)] * 9, gaussian_mixture([1], [[0, 0]], S)
    )
    assert_close((first.A, first.cov_v), (last.A, last.cov_v))
    assert_close((first.A.trace(), first.A.det()), (F.trace(), F.det()))

    x, z = torch.randn(2, 9, 1, dtype=torch.float64)
    for step in exact_reversal([LinearSystem.diffusion(0.2)] * 3, NORMAL):
        assert_close(step.system.undo(x, step.decode(x, z)), 0.8**0.5 * x - 0.2**0.5 * z)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda: revgen.gaussian_reversal([LinearSystem(1, 1)], TWO_MODES),
            "initial to be Gaussian",
        ),
        (lambda: revgen.compose([LinearSystem(1, 1, TWO_MODES)]), "noise to be Gaussian"),
        (lambda: revgen.compose([revgen.NonlinearSystem(torch.add, NORMAL)]), "linear systems"),
        (lambda: revgen.affine_model(LinearSystem(1, 1), [0], [0], [[0]]), "D is singular"),
        (lambda: revgen.affine_model(LinearSystem(1, 1), [0], [0], [1]), "must end in"),
        (lambda: revgen.score_from_moments(LinearSystem(F, G[:, :1]), [0], [[1]]), "m < n"),
        (
            lambda: revgen.moments_from_score(LinearSystem(F, G, GAUSSIAN), [0, 0], EYE),
            "standard normal",
        ),
    ],
)
def test_a_mistake_names_its_cause(mistake, message):
    with pytest.raises(RevgenError, match=message):
        mistake()
