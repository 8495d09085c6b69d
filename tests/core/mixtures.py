"""Hard mixtures, and SciPy's judgement of an inverse. The torch and Triton tests share them."""

import itertools

import numpy as np
import torch
from scipy import special

from revgen.core.mixture import Mixture


def hard_mixtures(components, n, dtype, seed=0):
    """Modes up to thousands of scales apart, scales 1000 times apart, and z out to 30."""
    rng = np.random.default_rng([seed, components])
    logits = rng.normal(size=(components, n)) * rng.choice([0.5, 3, 10], n)
    mean = rng.normal(size=(components, n)) * rng.choice([0.01, 1, 30], n)
    scale = 10 ** rng.uniform(-2, 1, (components, n))
    if components > 1:
        scale[0, ::4], scale[1, ::4] = 0.01, 10
    z = np.where(rng.random(n) < 0.5, rng.normal(size=n), rng.uniform(-30, 30, n))
    z[:3] = -30, 0, 30
    parts = special.log_softmax(logits, 0), mean, scale
    return Mixture(*(torch.tensor(part, dtype=dtype) for part in parts)), torch.tensor(
        z, dtype=dtype
    )


def reference_z(law, u):
    """Phi^-1(F(u)) by SciPy, in float64."""
    log_weight, mean, scale = (p.double().numpy() for p in (law.log_weight, law.mean, law.scale))
    e = (np.asarray(u, np.float64) - mean) / scale
    lower, upper = (special.logsumexp(log_weight + special.log_ndtr(s * e), 0) for s in (1, -1))
    return np.where(lower < upper, 1, -1) * special.ndtri_exp(np.minimum(lower, upper))


def assert_inverts(law, z, u):
    """F(u) returns z within the tolerance or, where u is too coarse for that, within 3 ulps."""
    z, u = z.double().numpy(), u.numpy()
    tolerance = 1e-4 * np.maximum(1, abs(z)) if u.dtype == np.float32 else 1e-10
    got, ulp = reference_z(law, u), np.spacing(abs(u))
    coarse = reference_z(law, u + ulp) - reference_z(law, u - ulp) > 2 * tolerance
    bracketed = (reference_z(law, u - 3 * ulp) <= z) & (z <= reference_z(law, u + 3 * ulp))
    wrong = ~((abs(got - z) <= tolerance) | (coarse & bracketed))
    assert not wrong.any(), f"{wrong.sum()} wrong, such as {got[wrong][:3]} for {z[wrong][:3]}"


def extreme_mixtures(dtype):
    """Every combination of finite values from the smallest to the largest."""
    tiny, huge = torch.finfo(dtype).tiny, torch.finfo(dtype).max
    places, scales = [-huge, -1e10, -1, 0, tiny, 40, huge], [tiny, 1e-10, 1, 1e10, huge]
    cases = itertools.product(places, places, places, scales, scales, [-huge, -50, -0.7])
    z, m1, m2, s1, s2, logit = torch.tensor(list(cases), dtype=dtype).T
    log_weight = torch.stack([logit, torch.zeros_like(logit)]).log_softmax(0)
    return Mixture(log_weight, torch.stack([m1, m2]), torch.stack([s1, s2])), z
