"""Everything after the backward pass: clipping, Muon and Adam, weight decay, and the EMA."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from revgen.core.devices import arithmetic
from revgen.core.graphs import Replayed

MOMENTUM = 0.9
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
"""The coefficients of Muon's Newton-Schulz iteration, which drives singular values to near 1."""
SMALLEST_SIDE = 16
"""A layer is "wide", and is trained by Muon, if it has at least this many inputs and outputs."""


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """A batch of matrices with their singular vectors kept and their singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, dtype).mT
    a, b, c = NEWTON_SCHULZ
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(dtype)
    if dtype == torch.bfloat16:
        for _ in range(5):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x.to(matrices.dtype)
    # Each iteration multiplies x by a polynomial in x x^T, so it is enough to iterate on x x^T.
    # That diverges with fewer digits than float32 has.
    gram = x @ x.mT
    total = identity = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    for _ in range(4):
        factor = torch.baddbmm(a * identity + b * gram, gram, gram, alpha=c)
        gram, total = factor @ gram @ factor, factor @ total
    return total @ x


class MuonAdam(torch.optim.Adam):
    """Muon on a model's wide matrices and convolutions, and fused Adam on its other parameters.

    Muon's updates are scaled to the size of Adam's, so one learning rate serves both. Unlike
    `torch.optim.Muon`, it handles convolutions, and batches matrices of the same shape. An update
    whose gradient is not finite changes nothing. `step` never waits for the device, so a CUDA graph
    can record it.

    Args:
        model: The model whose parameters are updated.
        lr: The learning rate, which may be changed in `param_groups`.
        weight_decay: Each update shrinks Muon's matrices by this times the learning rate.
        ema: A copy of the model. Each update moves it towards the model by the fraction `ema_rate`.
        clips: Whether to clip the gradient to a norm of 1.
        bfloat16: Whether Muon iterates in bfloat16, which is slow where it is emulated.
        muon: Whether to use Muon. Otherwise Adam updates every parameter.

    Attributes:
        skips: Two counts of skipped updates: the total, and the latest consecutive ones.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float,
        weight_decay: float = 0.0,
        ema: nn.Module | None = None,
        clips: bool = True,
        bfloat16: bool = False,
        muon: bool = True,
    ) -> None:
        layers = [m for m in model.modules() if muon and isinstance(m, nn.Linear | nn.Conv2d)]
        wide = dict.fromkeys(m.weight for m in layers if min(m.weight.shape[:2]) >= SMALLEST_SIDE)
        rest = [p for p in model.parameters() if p not in wide]
        groups: list[dict[str, Any]] = [{"params": list(wide)}, {"params": rest}]
        super().__init__(groups, lr=lr, betas=(0.9, 0.99), fused=True)
        self._step_supports_amp_scaling = False  # Muon needs its gradients unscaled for it.
        self.weight_decay, self.clips, self.bfloat16 = weight_decay, clips, bfloat16
        self.ema_and_weights = [] if ema is None else [_floats(ema), _floats(model)]
        self.ema_rate, self.calls = 0.0, 0
        self.skips = next(model.parameters()).new_zeros(2, dtype=torch.float32)
        self.graphs: dict[int, Replayed] | None = None

    def record(self) -> None:
        """Replay later updates as CUDA graphs. Each `grad` must then stay at one address.

        The guide has gradients only in some updates, so each number of gradients has its own graph.
        """
        name = "the optimiser's step"
        self.graphs = defaultdict(lambda: Replayed(self._update, name, writes=self._written))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update all parameters that have a gradient."""
        loss = closure() if closure else None
        self.calls += 1
        numbers = self.param_groups[0]["lr"], self.ema_rate
        with torch.no_grad(), arithmetic(self.skips.device, "float32"):
            count = sum(map(len, self._trained()))
            update = self._update if self.graphs is None else self.graphs[count]
            update(*(self.skips.new_full((), number) for number in numbers))
        return loss

    def _update(self, rate: Tensor, ema_rate: Tensor) -> Tensor:
        """Make one update, and return the gradient's norm."""
        wide, rest = self._trained()
        gradients = [p.grad for p in (*wide, *rest)]
        norm = torch.nn.utils.get_total_norm(gradients)
        # Ranks have averaged their gradients by now, so all of them skip the same updates.
        skip = norm.isfinite().logical_not().float()
        self.skips.add_(skip)[1].mul_(skip)
        if self.clips:
            torch._foreach_mul_(gradients, (1 / (norm + 1e-6)).clamp(max=1))
        go = 1 - skip
        self._muon(wide, rate * go, (1 - MOMENTUM) * go)
        self._adam(rest, rate, skip)
        if self.ema_and_weights:  # `_foreach_lerp_` is slow with a weight that is a tensor.
            ema, weights = self.ema_and_weights
            moves = torch._foreach_sub(weights, ema)
            torch._foreach_mul_(moves, ema_rate * go)
            torch._foreach_add_(ema, moves)
        return norm

    def _muon(self, parameters: list[Any], rate: Tensor, momentum_rate: Tensor) -> None:
        by_shape = defaultdict(list)
        for p in parameters:
            by_shape[p.shape].append(p)
        for weights in by_shape.values():
            # Convolutions are stored channels last, so these stacks are plain copies.
            kept = [self._state(p, "momentum")["momentum"].movedim(1, -1) for p in weights]
            gradients = torch.stack([p.grad.movedim(1, -1) for p in weights]).nan_to_num_(0, 0, 0)
            momenta = torch.stack(kept).lerp_(gradients, momentum_rate.to(gradients))
            torch._foreach_copy_(kept, momenta.unbind())
            nesterov = gradients.lerp_(momenta, MOMENTUM).flatten(2)
            updates = orthogonalise(nesterov, torch.bfloat16 if self.bfloat16 else nesterov.dtype)
            torch.mul(updates, rate * (0.2 * max(updates.shape[1:]) ** 0.5), out=nesterov)
            if self.weight_decay:
                torch._foreach_mul_(weights, 1 - self.weight_decay * rate)
            torch._foreach_sub_(weights, nesterov.view_as(momenta).movedim(-1, 2).unbind())

    def _adam(self, parameters: list[Any], rate: Tensor, skip: Tensor) -> None:
        group = self.param_groups[1]
        states = [self._state(p, "exp_avg", "exp_avg_sq") for p in parameters]
        adam(
            parameters,
            [p.grad for p in parameters],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            found_inf=skip,
            lr=rate,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{key: group[key] for key in ("amsgrad", "weight_decay", "eps", "maximize")},
        )

    def _state(self, p: Tensor, *moments: str) -> dict[str, Tensor]:
        if not self.state[p]:  # Adam expects `step` in each state that it loads, even Muon's.
            step = p.new_zeros((), dtype=torch.float32)
            self.state[p] = {"step": step} | {name: torch.zeros_like(p) for name in moments}
        return self.state[p]

    def _trained(self) -> list[list[Any]]:
        return [[p for p in group["params"] if p.grad is not None] for group in self.param_groups]

    def _written(self) -> list[Tensor]:
        trained = [p for group in self._trained() for p in group]
        tensors = [x for p in trained for x in (p, p.grad, *self.state.get(p, {}).values())]
        return [self.skips, *tensors, *(self.ema_and_weights[0] if self.ema_and_weights else ())]


def _floats(model: nn.Module) -> list[Tensor]:
    """The weights, and buffers such as a batch norm's statistics."""
    return [x for x in (*model.parameters(), *model.buffers()) if x.is_floating_point()]
