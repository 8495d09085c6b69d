"""The Triton kernels without a GPU. Triton fixes its mode on import, so each test has a process."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from revgen.core import noise
from revgen.networks import heads
from tests.core.mixtures import assert_inverts, extreme_mixtures, hard_mixtures
from tests.networks.heads import HEAD_CASES, feedback_case, head_case

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

INTERPRET = """
import importlib, numpy, torch
from revgen.core.kernels import mixture_inverse

mixture_inverse.ENTRIES_PER_PROGRAM = 4096  # The interpreter is slow for each program.
module, name, cases = torch.load("cases.pt", weights_only=False)
function = getattr(importlib.import_module(module), name)
with numpy.errstate(all="ignore"):
    answers = [function(*case) for case in cases]
torch.save([tuple(x) if isinstance(x, tuple) else x for x in answers], "answers.pt")
"""

COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from revgen.core.kernels import mixture_inverse, philox
from revgen.networks import kernels

sizes = (1, 1), (2, 2), (3, 4), (8, 8)
variants = [(mixture_inverse.solve_kernel, {"COMPONENTS": k, "ROWS": r}) for k, r in sizes[1:]]
variants += [(kernels.head_kernel, {"K": k, "ROWS": r}) for k, r in sizes[:3]]
plain = kernels.follow_kernel, kernels.feedback_kernel, philox.uniform_kernel
for kernel, constants in variants + [(kernel, {}) for kernel in plain]:
    constants = constants | {"BLOCK": 128}
    signature = {name: "*fp32" if name.endswith("_at") else "i32" for name in kernel.arg_names}
    signature |= {"key_at": "*i64"} if "key_at" in signature else {}
    source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    print(".target sm_90" in compiled.asm["ptx"] and len(compiled.asm["cubin"]) > 0)
"""


def python(code, root, interpret):
    environment = {**os.environ, "TRITON_INTERPRET": str(int(interpret)), "PYTHONPATH": str(root)}
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


@pytest.fixture
def interpret(pytestconfig):
    def run(module, name, cases):
        torch.save((f"revgen.{module}", name, cases), "cases.pt")
        python(INTERPRET, pytestconfig.rootpath, interpret=True)
        return torch.load("answers.pt")

    return run


def test_the_inverse_matches_scipy_and_torch(interpret):
    hard = [hard_mixtures(components, 3000, torch.float32) for components in range(1, 9)]
    cases = [*hard, extreme_mixtures(torch.float32)]
    cases = [(z, law.log_weight, law.mean, law.scale) for law, z in cases]
    *answers, extreme = interpret("core.kernels", "solve", cases)

    assert not extreme.isnan().any()
    for (law, z), u in zip(hard, answers, strict=True):
        assert_inverts(law, z, u)
        # Between modes the cdf is flat and u is not determined, so compare where it has a slope.
        reference, unit = law.decode(z), law.scale.amax(0)
        steep = (law.log_prob(reference) + z**2 / 2).exp() * unit > 0.1
        assert steep.float().mean() > 0.8
        assert ((u - reference).abs() <= 1e-3 * unit + 1e-6 * u.abs())[steep].all()


def test_the_devices_noise_is_numpys_bit_for_bit(interpret):
    cases = [
        (0, range(3), 1),
        (7, range(5, 8), 1029),
        (2**64 - 1, noise.streams("encode", 2**32 - 1, 2), 16),
        (2**63, noise.streams("vary", 2**61, 2), 23),
    ]
    answers = interpret("core.kernels", "uniform", [(*case, "cpu") for case in cases])
    for (seed, indices, size), v in zip(cases, answers, strict=True):
        assert v.equal(noise.uniform(seed, indices, (size,)))


def test_the_fused_head_is_torchs(interpret):
    cases = [head_case(components, shape) for components, shape in HEAD_CASES]
    outputs, noisy, smooth, log_snr, t = cases[-1]
    cases.append((outputs, noisy, smooth, log_snr + torch.randn_like(noisy[:, :1]), t))  # a hint
    for case, answer in zip(
        cases, interpret("networks.kernels", "mixture_head", cases), strict=True
    ):
        torch.testing.assert_close(answer, tuple(heads.mixture_head(*case)), rtol=1e-4, atol=1e-5)


def test_the_fused_feedback_is_torchs(interpret):
    cases = [feedback_case(tau) for tau in (0, 0.3)]
    for case, answer in zip(cases, interpret("networks.kernels", "feedback", cases), strict=True):
        torch.testing.assert_close(answer, heads.feedback(*case), rtol=1e-4, atol=1e-5)


def test_fused_chroma_follows_luma_as_in_torch(interpret):
    y, mean, variance, tau, _ = feedback_case(0.3)
    case = y[:, :1], mean, variance, tau, *torch.randn(2, *y.shape)
    (answer,) = interpret("networks.kernels", "follow_luma", [case])
    torch.testing.assert_close(answer, heads.follow_luma(*case), rtol=1e-4, atol=1e-5)


def test_the_kernels_compile_for_sm_90(pytestconfig):
    assert python(COMPILE, pytestconfig.rootpath, interpret=False).split() == ["True"] * 9
