"""Each check passes right reversals and fails wrong ones."""

import pytest
import torch
from scipy import stats

import revgen
from revgen import LinearSystem, RevgenError, exact_reversal, gaussian_mixture
from revgen.systems.checks import characteristic
from revgen.systems.distances import sliced_wasserstein
from tests.vectors import NORMAL, PLANE, TWO_MODES, F, G, column, tensor

SYSTEMS = [LinearSystem(1, 1.5)]
EXACT = exact_reversal(SYSTEMS, TWO_MODES)
TRUTH, X = EXACT[0], column(-2, -0.3, 0.5, 2)
PLANAR = exact_reversal([LinearSystem(F, 2 * G)], PLANE)
POINTS = tensor([[0, 0], [-1, 1], [2, 0.5]])


def cdf(x, u):
    return torch.special.ndtr(TRUTH.encode(x, u))


def verdicts(step, truth, x, initial):
    checks = [revgen.check_characteristic, revgen.check_density_ratio]
    checks += [revgen.check_one_curve] * (x.shape[1] == 1)
    paths = revgen.simulate([truth.system], initial, 50_000)
    return [revgen.check_whiteness([step], paths), *(check(step, truth, x) for check in checks)]


@pytest.mark.parametrize(
    "step",
    [
        TRUTH,
        cdf,
        lambda x, u: -TRUTH.encode(x, u).sinh(),
        revgen.Relabelled(TRUTH, TWO_MODES),
    ],
    ids=["exact", "its cdf", "decreasing", "two modes"],
)
def test_right_reversals_pass(step):
    for verdict in verdicts(step, TRUTH, X, TWO_MODES):
        assert verdict, str(verdict)


@pytest.mark.parametrize(
    "step",
    [
        revgen.moment_matched(EXACT)[0],
        exact_reversal(SYSTEMS, NORMAL)[0],
        lambda x, u: u,
        lambda x, u: u - TRUTH.conditioner.moments(x).mean,
        lambda x, u: x + cdf(x, u),
    ],
    ids=["best Gaussian", "wrong state", "forward noise", "innovation", "moving range"],
)
def test_wrong_reversals_fail(step):
    for verdict in verdicts(step, TRUTH, X, TWO_MODES):
        assert not verdict, str(verdict)


def test_an_h_that_folds_is_no_reversal():
    assert not revgen.check_density_ratio(lambda x, u: TRUTH.encode(x, u).abs(), TRUTH, X)


def test_a_moving_range_fails_on_its_range():
    assert "range" in str(revgen.check_density_ratio(lambda x, u: x + cdf(x, u), TRUTH, X))


def test_in_the_plane_any_order_of_entries_passes_and_a_gaussian_kernel_fails():
    swapped = exact_reversal([LinearSystem(F, 2 * G.flip(1))], PLANE)[0]
    for step in PLANAR[0], lambda x, u: swapped.encode(x, u.flip(1)):
        assert all(verdicts(step, PLANAR[0], POINTS, PLANE))
    assert not any(verdicts(revgen.moment_matched(PLANAR)[0], PLANAR[0], POINTS, PLANE))


def test_an_h_that_is_white_but_not_one_to_one_fails_theorem_3():
    def wound(x, u):
        a, b = PLANAR[0].encode(x, u).unbind(1)
        return a.exp()[:, None] * torch.stack([(2 * b).cos(), (2 * b).sin()], 1)

    assert [bool(v) for v in verdicts(wound, PLANAR[0], POINTS, PLANE)] == [True, True, False]


def test_whiteness_covers_every_step_and_the_law_of_z():
    systems = [LinearSystem(F, G)] * 4
    steps, paths = list(exact_reversal(systems, PLANE)), revgen.simulate(systems, PLANE)
    assert revgen.check_whiteness(steps, paths)
    assert "v_3" in str(revgen.check_whiteness([*steps[:2], lambda x, u: u, steps[3]], paths))

    class Wide:
        def encode(self, x, u):
            return 1.2 * steps[0].encode(x, u)

    verdict = revgen.check_whiteness([Wide(), *steps[1:]], paths)
    assert not verdict
    assert "uniform" in str(verdict)


def test_theorem_4_has_the_characteristic_function_of_the_unit_cube():
    (_, x), (u,) = revgen.simulate([PLANAR[0].system], PLANE, 100_000)
    w = tensor([[1, 2], [-4, 0.5]])
    found = characteristic(torch.special.ndtr(PLANAR[0].encode(x, u)), w)
    assert (found - (((1j * w).exp() - 1) / (1j * w)).prod(1)).abs().max() < 0.015


def test_only_a_gaussian_state_has_an_affine_reversal_unless_noise_misses_the_mixture():
    assert not revgen.check_affine(TRUTH, X)
    assert not revgen.check_affine(PLANAR[0], POINTS)
    gaussian = gaussian_mixture([1], [[1, 0]], [[[2, 0.5], [0.5, 1]]])
    assert revgen.check_affine(exact_reversal([LinearSystem(F, G)], gaussian)[0], POINTS)

    half = gaussian_mixture([1, 1], [[0, -2], [0, 2]], [[[1, 0], [0, 0.2]]] * 2)
    systems = [LinearSystem(torch.eye(2), [[1], [0]])]
    assert revgen.check_affine(exact_reversal(systems, half)[0], POINTS)
    assert revgen.check_whiteness([lambda x, u: x[:, :1] / 2 - u], revgen.simulate(systems, half))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: revgen.check_characteristic(TRUTH, TRUTH, column(1, 1)), "two or more different"),
        (lambda: revgen.check_characteristic(lambda x, u: u[:, 0], TRUTH, X), "shape of u"),
        (
            lambda: revgen.check_whiteness(lambda x, u: 0 * u, revgen.simulate(SYSTEMS, NORMAL)),
            "does not change",
        ),
        (lambda: revgen.check_density_ratio(lambda x, u: u.detach(), TRUTH, X), "differentiate"),
        (lambda: revgen.check_affine(revgen.moment_matched(EXACT)[0], X), "step of exact_reversal"),
        (lambda: revgen.check_one_curve(PLANAR[0], PLANAR[0], POINTS), "scalar noise"),
        (lambda: revgen.check_whiteness(EXACT, revgen.simulate(SYSTEMS, NORMAL, 9)), "500 paths"),
    ],
)
def test_a_check_that_could_not_fail_is_refused(mistake, message):
    with pytest.raises(RevgenError, match=message):
        mistake()


def test_the_sliced_distance_of_scalars_is_scipys():
    a, b = torch.randn(500, 1), torch.rand(500, 1)
    assert sliced_wasserstein(a, b) == pytest.approx(
        stats.wasserstein_distance(a[:, 0], b[:, 0]), rel=1e-5
    )
