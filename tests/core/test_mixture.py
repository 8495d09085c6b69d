import mpmath
import numpy as np
import pytest
import torch
from scipy import special, stats

from revgen.core import inverse
from revgen.core.mixture import Mixture
from tests.core.mixtures import assert_inverts, extreme_mixtures, hard_mixtures, reference_z

both_precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


@both_precisions
@pytest.mark.parametrize("components", range(1, 9))
def test_the_cdf_of_the_inverse_returns_z(components, dtype):
    law, z = hard_mixtures(components, 20_000, dtype)
    assert_inverts(law, z, law.decode(z))


def test_the_judge_rejects_a_slightly_wrong_inverse():
    law, z = hard_mixtures(3, 100, torch.float32)
    with pytest.raises(AssertionError):
        assert_inverts(law, z, law.decode(z + 3e-4))


def test_the_inverse_agrees_with_mpmath():
    law, z = hard_mixtures(4, 40, torch.float64)
    u = law.decode(z)
    with mpmath.workdps(40):
        for i in range(len(z)):
            side = -1 if z[i] > 0 else 1
            rows = zip(
                *(p[:, i].tolist() for p in (law.log_weight, law.mean, law.scale)), strict=True
            )
            mass = sum(
                mpmath.exp(w) * mpmath.ncdf(side * (mpmath.mpf(u[i].item()) - m) / s)
                for w, m, s in rows
            )
            assert abs(mass - mpmath.ncdf(side * z[i].item())) / mpmath.npdf(z[i].item()) < 1e-10


@both_precisions
def test_the_cdf_matches_scipy_far_into_both_tails(dtype):
    law, z = hard_mixtures(5, 5000, dtype)
    u = law.decode(1.5 * z)
    tolerance = 1e-5 if dtype == torch.float32 else 1e-13
    np.testing.assert_allclose(law.encode(u), reference_z(law, u), rtol=tolerance, atol=tolerance)


def test_the_log_density_matches_scipy():
    law, z = hard_mixtures(5, 1000, torch.float64)
    u = law.decode(z)
    terms = law.log_weight.numpy() + stats.norm.logpdf(u, law.mean, law.scale)
    np.testing.assert_allclose(law.log_prob(u), special.logsumexp(terms, 0), rtol=1e-12, atol=1e-12)


@both_precisions
@pytest.mark.parametrize("method", ["decode", "encode", "log_prob"])
def test_finite_input_never_gives_nan(method, dtype):
    law, values = extreme_mixtures(dtype)
    assert not getattr(law, method)(values).isnan().any()


def test_a_component_narrower_than_an_ulp_does_not_trap_the_search():
    """The first guess lands on the spike at 1, where the slope is huge and the root is far off."""
    law = Mixture(
        torch.tensor([[0.5], [0.5]]).log(),
        torch.tensor([[1.0], [2.0]]),
        torch.tensor([[1e-12], [1.0]]),
    )
    z = torch.tensor([-1.0, -0.5, 0.1, 1.0])
    assert_inverts(law, z, law.decode(z))


def test_an_entry_does_not_depend_on_its_neighbours(monkeypatch):
    law, z = hard_mixtures(3, 1000, torch.float64)
    whole = law.decode(z)
    monkeypatch.setattr(inverse, "CHUNK", 37)
    torch.testing.assert_close(law.decode(z), whole, rtol=1e-9, atol=1e-9)


def test_parameters_broadcast_against_values():
    law = Mixture(
        torch.tensor([0.3, 0.7]).log().view(2, 1, 1), torch.randn(2, 5, 1), torch.ones(2, 1, 1)
    )
    z = torch.randn(5, 7)
    torch.testing.assert_close(law.encode(law.decode(z)), z, atol=1e-4, rtol=0)
    assert law.decode(torch.zeros(5, 0)).shape == (5, 0)


def test_the_inverse_has_the_gradient_of_finite_differences():
    def decode(z, logits, mean, log_scale):
        return Mixture(logits.log_softmax(0), mean, log_scale.exp()).decode(z)

    z = torch.tensor([-20.0, -1, 0.3, 2, 20], dtype=torch.float64, requires_grad=True)
    parameters = [torch.randn(3, 5, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert torch.autograd.gradcheck(decode, (z, *parameters))
