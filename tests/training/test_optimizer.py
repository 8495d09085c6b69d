import copy

import pytest
import torch
from torch import nn

from revgen.training.optimizer import MuonAdam, orthogonalise


@pytest.mark.parametrize("shape", [(32, 96), (96, 32)])
def test_orthogonalising_approaches_the_polar_factor(shape):
    matrices = torch.randn(3, *shape)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalise(matrices) - left @ right, 2).max() < 0.35


def test_wide_weights_follow_muon_and_the_rest_adam():
    model = nn.Sequential(nn.Conv2d(32, 32, 3), nn.Conv2d(32, 32, 3), nn.Conv2d(32, 2, 1))
    twin, x = copy.deepcopy(model), torch.randn(16, 32, 8, 8)
    for network in model, twin:
        network(x).square().sum().backward()
    MuonAdam(model, 0.01).step()

    for new, old in zip(model[:2], twin[:2], strict=True):
        direction = orthogonalise(old.weight.grad.flatten(1)[None]).view_as(old.weight)
        expected = old.weight - 0.01 * 0.2 * 288**0.5 * direction
        torch.testing.assert_close(new.weight, expected, atol=1e-5, rtol=0)
    torch.optim.Adam(twin.parameters(), 0.01).step()
    torch.testing.assert_close(model[2].weight, twin[2].weight)
    torch.testing.assert_close(model[0].bias, twin[0].bias)
