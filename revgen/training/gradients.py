"""An image model's forward and backward pass, as one function that a CUDA graph can record."""

from typing import Any

import torch
from torch import Tensor, nn

from revgen.core.graphs import Replayed


class Gradients:
    """Computes a batch's loss and gradient together, and keeps each `grad` at one address.

    A CUDA graph cannot record DDP's hooks. So the gradient is taken with respect to detached
    aliases of the weights, which have no hooks. Every `grad` is a view of the vector `total`, and
    one all-reduce of that replaces DDP's.

    Args:
        model: Its `forward` computes the loss, and draws no random numbers.
        of_guide: Whether to train the guide on its own loss, rather than the main network.
        records: Whether calls are recorded and replayed. Otherwise they are eager.
        compiles: Whether to compile the blocks.
    """

    def __init__(
        self, model: nn.Module, of_guide: bool, records: bool, compiles: bool = False
    ) -> None:
        self.model, self.of_guide = model, of_guide
        self.weights = {
            name: p
            for name, p in model.named_parameters()
            if (name.startswith("guide.") if of_guide else p.requires_grad)
        }
        self.sizes = [p.numel() for p in self.weights.values()]
        self.total = next(iter(self.weights.values())).new_zeros(sum(self.sizes))
        self.grads = self._views(self.total)
        weights = list(model.parameters())
        # A batch norm, for one, writes to its buffers.
        buffers = [buffer for buffer in model.buffers() if buffer.dtype != torch.bool]
        name = f"the {'guide' if of_guide else 'network'}'s loss and gradient"
        replayed = Replayed(self._compute, name, lambda: weights, lambda: buffers, compiles)
        self.compute: Any = replayed if records else self._compute

    def loss(self, *inputs: Any) -> Tensor:
        """The loss. Its `backward` adds the gradient to the weights' `grad`, as any loss's does."""
        loss, gradient = self.compute(*inputs)
        loss.requires_grad_().register_hook(lambda factor: self._add(gradient, factor))
        return loss

    def average_over_ranks(self) -> None:
        """Average the accumulated gradient over all ranks, as DDP would."""
        torch.distributed.all_reduce(self.total.div_(torch.distributed.get_world_size()))

    def _add(self, gradient: Tensor, factor: Tensor) -> None:
        if next(iter(self.weights.values())).grad is None:  # as after `zero_grad`
            self.total.zero_()
        self.total.addcmul_(gradient, factor)
        for weight, grad in zip(self.weights.values(), self.grads, strict=True):
            weight.grad = grad

    def _compute(self, *inputs: Any) -> tuple[Tensor, Tensor]:
        """The loss, and the whole gradient as one vector."""
        aliases = {name: p.detach().requires_grad_() for name, p in self.weights.items()}
        kind = self.total.device.type
        # A graph must not record reads of cached casts, which are freed afterwards.
        # In float16, gradients would underflow, as the scaler's factor comes only afterwards.
        mixed = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.bfloat16
        with torch.autocast(kind, torch.bfloat16, mixed, cache_enabled=False):
            loss = torch.func.functional_call(self.model, aliases, (*inputs, self.of_guide))
        with torch.autocast(kind, enabled=False):
            gradients = torch.autograd.grad(loss, list(aliases.values()), materialize_grads=True)
        torch._foreach_copy_(self._views(gradient := torch.empty_like(self.total)), gradients)
        return loss.detach(), gradient

    def _views(self, vector: Tensor) -> list[Tensor]:
        """A view of the vector for each weight, with that weight's shape and strides."""
        parts = zip(vector.split(self.sizes), self.weights.values(), strict=True)
        return [part.as_strided(weight.shape, weight.stride()) for part, weight in parts]
