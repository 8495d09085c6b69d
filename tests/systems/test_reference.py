"""Values of Theorem 4 that were computed independently, by high-precision quadrature."""

import json
from pathlib import Path

import pytest
import torch

import revgen
from tests.vectors import logistic, tensor

CASES = json.loads(Path(__file__).with_name("reference_values.json").read_text())["cases"]
LINEAR = [case for case in CASES if case["system"]["type"] == "linear"]
F = {
    "nonlinear_logistic": lambda x, u: (
        0.9 * x + 0.4 * x.sin() + 0.7 * u + 0.2 * x.tanh() * u.tanh()
    ),
    "nonlinear_mixture_noise": lambda x, u: 0.7 * x + 0.1 * x**3 + 0.6 * u,
    "nonlinear_second_step": lambda x, u: 0.8 * x + 0.3 * x.sin() + 0.7 * u,
    "nonlinear_2d": lambda x, u: torch.stack(
        [
            0.9 * x[:, 0] + 0.3 * x[:, 0].sin() + 0.7 * u[:, 0],
            x[:, 1] * (0.9 + 0.2 * x[:, 0].sin()) + 0.4 * x[:, 0].sin() + u @ tensor([-0.3, 0.8]),
        ],
        1,
    ),
}


def law(of):
    if of["type"] == "logistic":
        return logistic(of["loc"], of["scale"])
    return revgen.gaussian_mixture(of["weights"], of["means"], of["covs"])


def system(case):
    if case["id"] in F:
        return revgen.NonlinearSystem(F[case["id"]], law(case["noise"]))
    return revgen.LinearSystem(case["system"]["F"], case["system"]["G"], law(case["noise"]))


def values(case):
    points = case["points"]
    return {key: tensor([point[key] for point in points]) for key in points[0]}


def assert_within(found, expected, tolerance):
    assert found.shape == expected.shape
    assert ((found - expected).abs() <= tolerance * expected.abs().clamp(min=1)).all(), (
        found - expected
    )


@pytest.mark.parametrize(
    ("case", "quadrature", "tolerance"),
    [pytest.param(case, False, 1e-9, id=f"{case['id']}-closed") for case in LINEAR]
    + [pytest.param(case, True, 1e-7, id=f"{case['id']}-quadrature") for case in CASES],
)
def test_reference_values(case, quadrature, tolerance):
    systems, at = [system(case)] * (case["k"] + 1), values(case)
    step = revgen.exact_reversal(systems, law(case["state"]), quadrature=quadrature)[-1]
    x, u, z = at["x_next"], at["u"], step.encode(at["x_next"], at["u"])
    mean, cov = step.conditioner.moments(x)
    found = {
        "z": z,
        "log_v": torch.special.log_ndtr(z),
        "log_one_minus_v": torch.special.log_ndtr(-z),
        "log_p_u_given_x_next": step.log_prob(x, u),
        "log_p_x_next": step.conditioner.log_marginal(x),
        "mean_u": mean,
        "cov_u": cov,
    }
    if "t" in at:
        found["ccgf"] = step.conditioner.cumulant(x, at["t"])
    solved = step.decode(x, at["z"])
    if case["id"] == "section8_separated":  # psi is ill-conditioned between the modes.
        assert_within(step.encode(x, solved), at["z"], tolerance)
    else:
        found |= {"u": solved, "x_prev": step.system.undo(x, solved)}
    for key, value in found.items():
        assert_within(value, at[key], tolerance)
    for key, sign in ("v", 1), ("one_minus_v", -1):
        v = torch.special.log_ndtr(sign * z).exp()
        torch.testing.assert_close(v, at[key], rtol=tolerance, atol=1e-300)


@pytest.mark.parametrize("case", LINEAR, ids=lambda case: case["id"])
def test_the_closed_form_in_float32(case):
    """Rounding x_next and u alone moves z by a few parts in a million."""
    step, at = revgen.exact_reversal([system(case)], law(case["state"]))[0], values(case)
    z = step.encode(at["x_next"].float(), at["u"].float())
    assert z.dtype == torch.float32
    assert_within(z, at["z"], 1e-4)
    assert_within(step.encode(at["x_next"].float(), step.decode(at["x_next"].float(), z)), z, 1e-4)


def test_the_gaussian_reversal_of_three_time_varying_steps():
    cases = [case for case in CASES if "gaussian_reversal" in case]
    steps = revgen.gaussian_reversal([system(case) for case in cases], law(cases[0]["state"]))
    assert len(steps) == 3
    for step, case in zip(steps, cases, strict=True):
        for key, expected in case["gaussian_reversal"].items():
            assert_within(getattr(step, key.removesuffix("33")), tensor(expected), 1e-9)
        at = values(case)
        assert_within(step.h(at["x_next"], at["u"]), at["v33"], 1e-9)
        assert_within(step(at["x_next"], at["v33"]), at["x_prev"], 1e-9)
