"""The Triton kernel without a GPU. Triton fixes its mode on import, so each test has a process."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from tests.core.mixtures import assert_inverts, extreme_mixtures, hard_mixtures

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

INTERPRET = """
import numpy, torch
from revgen.core import kernel

kernel.ENTRIES_PER_PROGRAM = 4096  # The interpreter is slow for each program.
with numpy.errstate(all="ignore"):
    torch.save([kernel.solve(*case) for case in torch.load("cases.pt")], "answers.pt")
"""

COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from revgen.core import kernel

for components, rows in (2, 2), (3, 4), (8, 8):
    constants = {"COMPONENTS": components, "ROWS": rows, "BLOCK": kernel.ENTRIES_PER_PROGRAM}
    signature = {name: "*fp32" for name in kernel.solve_kernel.arg_names}
    signature |= {"n": "i32", **dict.fromkeys(constants, "constexpr")}
    source = ASTSource(kernel.solve_kernel, signature, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    print(".target sm_90" in compiled.asm["ptx"] and len(compiled.asm["cubin"]) > 0)
"""


def python(code, root, interpret):
    environment = {**os.environ, "TRITON_INTERPRET": str(int(interpret)), "PYTHONPATH": str(root)}
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def test_the_interpreted_kernel_matches_scipy_and_torch(pytestconfig):
    hard = [hard_mixtures(components, 3000, torch.float32) for components in range(1, 9)]
    cases = [*hard, extreme_mixtures(torch.float32)]
    torch.save([(z, law.log_weight, law.mean, law.scale) for law, z in cases], "cases.pt")
    python(INTERPRET, pytestconfig.rootpath, interpret=True)
    *answers, extreme = torch.load("answers.pt")

    assert not extreme.isnan().any()
    for (law, z), u in zip(hard, answers, strict=True):
        assert_inverts(law, z, u)
        # Between modes the cdf is flat and u is not determined, so compare where it has a slope.
        reference, unit = law.decode(z), law.scale.amax(0)
        steep = (law.log_prob(reference) + z**2 / 2).exp() * unit > 0.1
        assert steep.float().mean() > 0.8
        assert ((u - reference).abs() <= 1e-3 * unit + 1e-6 * u.abs())[steep].all()


def test_the_kernel_compiles_for_sm_90(pytestconfig):
    assert python(COMPILE, pytestconfig.rootpath, interpret=False).split() == ["True"] * 3
