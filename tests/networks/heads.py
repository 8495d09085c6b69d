"""Arguments for the heads' arithmetic, wide enough to reach each of its limits."""

import torch

HEAD_CASES = [(1, (2, 1, 1, 1)), (2, (5, 3, 4, 7)), (3, (3, 3, 2, 1))]


def head_case(components, shape):
    noisy, smooth = torch.randn(2, *shape)
    log_snr = torch.tensor([4.0, -60, 0])[: shape[1]].view(1, -1, 1, 1)
    outputs = 3 * torch.randn(3 + 3 * components, *shape)
    return outputs, noisy, smooth, log_snr, torch.full((1, 1, 1, 1), 0.7)


def feedback_case(tau):
    y, mean, log_variance = 2 * torch.randn(3, 5, 3, 4, 7)
    std = torch.tensor([1, 0.01, 5]).view(1, 3, 1, 1)
    return y, mean, log_variance.exp(), torch.full((1, 1, 1, 1), float(tau)), std
