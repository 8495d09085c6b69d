"""Learned steps that give only possible states.

A learned law is a Gaussian mixture, so it puts a little mass on a u that no state explains, or
that leads back to a state beyond its bounds. Such a row is drawn again, which conditions the law
on what is possible. The new z is a hash of the row's own, so a result depends on its inputs alone.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from revgen.core import normal
from revgen.core.chain import ReverseStep
from revgen.core.tensors import as_floats
from revgen.core.walk import Groups, Law
from revgen.systems.batching import VectorConditioner
from revgen.systems.forward import VectorSystem

ATTEMPTS = 12
C = TypeVar("C", bound=VectorConditioner, covariant=True)


@dataclass(frozen=True)
class LearnedStep(ReverseStep[C]):
    """A reverse step whose `back` gives a possible state. `encode` and `decode` are the network's.

    Attributes:
        bounds: Of x, (2, n), if they are known.
        known: Rows x and their x_next. If no draw explains an x_next, the nearest lends its x.
    """

    system: VectorSystem
    bounds: Tensor | None = None
    known: tuple[Tensor, Tensor] | None = None

    def back(self, x_next: Tensor, z: Tensor) -> Tensor:
        x_next = as_floats("x_next", x_next)
        return self.conditioner.by_rows(self._back, x_next, z=z).to(x_next)

    def _back(self, x_next: Tensor, z: Tensor) -> Tensor:
        x, lost = _redrawn(self._try, x_next, z)
        if not lost.any():
            return x
        if self.known is None:
            return super().back(x_next, z)  # Says which row has no state.
        states, reached = self.known
        distance = ((x_next[lost, None] - reached) / reached.std(0)).nan_to_num().norm(dim=2)
        return x.index_put((lost,), states[distance.argmin(1)])

    def _try(self, x_next: Tensor, z: Tensor) -> Tensor:
        return _within(self.system.g(x_next, self.decode(x_next, z))[0], self.bounds)


class Redrawn(VectorConditioner):
    """The learned law of a chain's first state, whose `decode` keeps within the bounds (2, n)."""

    def __init__(self, law: VectorConditioner, bounds: Tensor) -> None:
        self.law, self.bounds, self.n, self.m, self.chunk = law, bounds, 0, law.m, law.chunk

    def groups(self, x_next: Tensor) -> Groups[Law, None]:
        return self.law.groups(x_next)

    def decode(self, x_next: Tensor | None, z: Tensor) -> Tensor:
        return self.by_rows(self._decode, x_next, z=z)

    def _decode(self, nothing: Tensor, z: Tensor) -> Tensor:
        x, lost = _redrawn(lambda *rows: _within(self.law.decode(*rows), self.bounds), nothing, z)
        return x.index_put((lost,), self.law.decode(None, z[lost]).clamp(*self.bounds))


def _within(x: Tensor, bounds: Tensor | None) -> Tensor:
    return x if bounds is None else x.masked_fill((x < bounds[0]) | (x > bounds[1]), math.nan)


def _redrawn(
    draw: Callable[[Tensor, Tensor], Tensor], x_next: Tensor, z: Tensor
) -> tuple[Tensor, Tensor]:
    """`draw` on rows, again with other z where it gives NaN, and the rows where it still does."""
    x = draw(x_next, z)
    if not (lost := x.isnan().any(1)).any():
        return x, lost
    first, failed, found, z = z, lost, x.detach().clone(), z.detach().clone()
    with torch.no_grad():
        for attempt in range(1, ATTEMPTS + 1):
            if lost.any():
                v = ((first[lost] + math.pi) * 1000 * math.e * attempt**1.5) % 1
                z[lost] = normal.quantile(v)
                found[lost] = draw(x_next[lost], z[lost])
                lost = found.isnan().any(1)
    if x.requires_grad:  # Once more without the failures, whose NaN would reach the gradients.
        z = z.where(failed[:, None], first)
        found = found.index_put((~lost,), draw(x_next[~lost], z[~lost]))
    return found, lost
