import copy

import pytest
import torch
from torch import nn

from revgen.training.optimizer import MuonAdam, orthogonalise


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(32, 96), (96, 32)])
def test_orthogonalising_approaches_the_polar_factor(shape, dtype):
    matrices = torch.randn(3, *shape)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalise(matrices, dtype) - left @ right, 2).max() < 0.35


def test_wide_weights_follow_muon_and_the_rest_adam():
    model = nn.Sequential(nn.Conv2d(32, 32, 3), nn.Conv2d(32, 32, 3), nn.Conv2d(32, 2, 1))
    twin, x = copy.deepcopy(model), torch.randn(16, 32, 8, 8)
    for network in model, twin:
        network(x).square().sum().backward()
    MuonAdam(model, 0.01, weight_decay=0.5, clips=False).step()

    for new, old in zip(model[:2], twin[:2], strict=True):
        direction = orthogonalise(old.weight.grad.flatten(1)[None], torch.float32).view_as(
            old.weight
        )
        expected = (1 - 0.01 * 0.5) * old.weight - 0.01 * 0.2 * 288**0.5 * direction
        torch.testing.assert_close(new.weight, expected, atol=1e-5, rtol=0)
    torch.optim.Adam(twin.parameters(), 0.01).step()
    torch.testing.assert_close(model[2].weight, twin[2].weight)
    torch.testing.assert_close(model[0].bias, twin[0].bias)


def test_gradients_are_clipped_as_torch_clips_them():
    model, x = nn.Linear(3, 2), torch.randn(4, 8, 3) * torch.tensor([30, 0.1, 5, 1]).view(4, 1, 1)
    twin = copy.deepcopy(model)
    ours, theirs = MuonAdam(model, 0.01), torch.optim.Adam(twin.parameters(), 0.01, (0.9, 0.99))
    for batch in x:
        for network in model, twin:
            network.zero_grad()
            network(batch).square().mean().backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        ours.step()
        theirs.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_the_average_follows_a_batch_norms_statistics():
    model = nn.BatchNorm1d(3)
    optimizer = MuonAdam(model, 0.01, ema=(average := copy.deepcopy(model)))
    model(5 + torch.randn(8, 3)).square().sum().backward()
    optimizer.ema_rate = 0.25
    optimizer.step()
    torch.testing.assert_close(average.running_mean, model.running_mean / 4)
