from pathlib import Path

import pytest
import torch
from PIL import Image

from revgen.cli import main
from revgen.systems import open_problems
from tests.vectors import column, tensor


def test_a_reversal_with_two_mode_noise_cannot_be_reversed():
    v = open_problems.noise_at_one_state(column(-2, -1, 1, 2))
    torch.testing.assert_close(v, column(0.499, 0.925, 0.075, 0.501), atol=6e-4, rtol=0)


def test_the_stationary_reversal_forgets_at_the_forward_rate():
    torch.testing.assert_close(open_problems.forgetting(3, 0.75), tensor([0.5, 0.25, 0.125]))


def test_the_continuous_limit_has_the_orders_1_and_one_and_a_half():
    coarse, fine = (tensor(open_problems.distance_to_reverse_sde(dt)) for dt in (1e-4, 1e-5))
    assert (coarse / fine).log10().tolist() == pytest.approx([1, 1.5], abs=0.02)


def test_the_command_writes_the_figures_and_the_verdicts():
    pytest.importorskip("hydra")
    main(["paper", "updates=2", "out=figures"])
    assert all(Image.open(path).width > 500 for path in Path("figures").glob("*.png"))
    assert len(list(Path("figures").glob("*.png"))) == 4
    verdicts = [
        line
        for line in Path("figures/table.md").read_text().splitlines()
        if "limit " in line and ": " in line
    ]
    failed = [line for line in verdicts if "FAILED" in line]
    assert failed == [
        line for line in verdicts if "best Gaussian" in line or "mixture state" in line
    ]
    assert len(failed) == 5
