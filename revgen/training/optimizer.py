"""Muon for the hidden matrices and Adam for the rest, as one optimiser."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from revgen.core.devices import arithmetic

MOMENTUM = 0.9
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
"""The quintic of Muon's authors, which drives singular values quickly to near 1."""
SMALLEST_SIDE = 16


def orthogonalise(matrices: Tensor) -> Tensor:
    """A batch of matrices with their singular vectors kept and their singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    # Each step multiplies x by a polynomial in x x^T, so only that small matrix is iterated.
    gram = x @ x.mT
    total = identity = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    for _ in range(4):
        factor = torch.baddbmm(a * identity + b * gram, gram, gram, alpha=c)
        gram, total = factor @ gram @ factor, factor @ total
    return total @ x


class MuonAdam(torch.optim.Adam):
    """Muon on a model's wide matrices and convolutions, and fused Adam on its other parameters.

    Muon's updates are scaled to the size of Adam's, so one learning rate serves both. Unlike
    `torch.optim.Muon`, it takes convolutions, batches matrices of one shape, and stays out of
    bfloat16, which most CPUs emulate slowly.
    """

    def __init__(self, model: nn.Module, lr: float) -> None:
        layers = [m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
        wide = [m.weight for m in layers if min(m.weight.shape[:2]) >= SMALLEST_SIDE]
        rest = [p for p in model.parameters() if all(p is not q for q in wide)]
        groups: list[dict[str, Any]] = [{"params": wide}, {"params": rest}]
        super().__init__(groups, lr=lr, betas=(0.9, 0.99), fused=True)
        self._step_supports_amp_scaling = False  # Muon needs its gradients unscaled for it.

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update all parameters that have a gradient."""
        loss = closure() if closure else None
        with arithmetic(self.param_groups[1]["params"][0].device, "float32"):  # TF32 would diverge.
            self._muon(self.param_groups[0])
        super().step()
        return loss

    @torch.no_grad()
    def _muon(self, group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)
        for p in group["params"]:
            if p.grad is not None:
                by_shape[p.shape].append(p)
                if p not in self.state:
                    # Adam looks for a step in each state that it loads.
                    self.state[p] = {"momentum": torch.zeros_like(p), "step": torch.zeros(())}
        for weights in by_shape.values():
            gradients = [p.grad for p in weights]
            momenta = [self.state[p]["momentum"] for p in weights]
            torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
            torch._foreach_lerp_(gradients, momenta, MOMENTUM)
            nesterov = torch.stack([g.movedim(1, -1) for g in gradients])  # as they are stored
            updates = orthogonalise(nesterov.flatten(2))
            rate = 0.2 * max(updates.shape[1:]) ** 0.5 * group["lr"]
            torch._foreach_sub_(
                weights, updates.reshape_as(nesterov).movedim(-1, 2).unbind(), alpha=rate
            )
            for p in weights:
                p.grad = None  # Adam passes over parameters without a gradient.
