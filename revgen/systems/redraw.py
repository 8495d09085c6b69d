"""Rejection sampling for learned steps, so that they return only valid states.

A learned distribution is a Gaussian mixture, so it puts a little mass on values of u for which no
previous state exists, or for which that state is out of bounds. Such a row is drawn again, which
conditions the distribution on validity. The new z is a hash of the row's original z, so the result
stays a deterministic function of the inputs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from revgen.core import normal
from revgen.core.chain import ReverseStep
from revgen.core.tensors import as_floats
from revgen.core.walk import Groups, Law
from revgen.systems.batching import VectorConditioner
from revgen.systems.forward import VectorSystem

ATTEMPTS = 12


@dataclass(frozen=True)
class LearnedStep[C: VectorConditioner](ReverseStep[C]):
    """A reverse step whose `back` redraws invalid states. `encode` and `decode` do not redraw.

    Attributes:
        bounds: The bounds of x, (2, n), if they are known.
        known: Example rows (x, x_next). If every redraw fails, the x of the example with the
            nearest x_next is returned.
    """

    system: VectorSystem
    bounds: Tensor | None = None
    known: tuple[Tensor, Tensor] | None = None

    def back(self, x_next: Tensor, z: Tensor) -> Tensor:
        x_next = as_floats("x_next", x_next)
        return self.conditioner.by_rows(self._back, x_next, z=z).to(x_next)

    def _back(self, x_next: Tensor, z: Tensor) -> Tensor:
        x, invalid = _redrawn(self._attempt, x_next, z)
        if not invalid.any():
            return x
        if self.known is None:
            return super().back(x_next, z)  # Raises an error that names the failing row.
        states, reached = self.known
        distance = ((x_next[invalid, None] - reached) / reached.std(0)).nan_to_num().norm(dim=2)
        return x.index_put((invalid,), states[distance.argmin(1)])

    def _attempt(self, x_next: Tensor, z: Tensor) -> Tensor:
        return _within(self.system.g(x_next, self.decode(x_next, z))[0], self.bounds)


class Redrawn(VectorConditioner):
    """The learned distribution of a chain's start, whose `decode` redraws values out of bounds."""

    def __init__(self, law: VectorConditioner, bounds: Tensor) -> None:
        self.law, self.bounds, self.n, self.m, self.chunk = law, bounds, 0, law.m, law.chunk

    def groups(self, x_next: Tensor) -> Groups[Law, None]:
        return self.law.groups(x_next)

    def decode(self, x_next: Tensor | None, z: Tensor) -> Tensor:
        return self.by_rows(self._decode, x_next, z=z)

    def _decode(self, nothing: Tensor, z: Tensor) -> Tensor:
        x, invalid = _redrawn(
            lambda *rows: _within(self.law.decode(*rows), self.bounds), nothing, z
        )
        return x.index_put((invalid,), self.law.decode(None, z[invalid]).clamp(*self.bounds))


def _within(x: Tensor, bounds: Tensor | None) -> Tensor:
    """Replace entries that are outside the bounds by NaN."""
    return x if bounds is None else x.masked_fill((x < bounds[0]) | (x > bounds[1]), math.nan)


def _redrawn(
    draw: Callable[[Tensor, Tensor], Tensor], x_next: Tensor, z: Tensor
) -> tuple[Tensor, Tensor]:
    """Call `draw`, and retry with a new z where it gives NaN. Also return the rows that failed."""
    x = draw(x_next, z)
    if not (invalid := x.isnan().any(1)).any():
        return x, invalid
    first, failed, found, z = z, invalid, x.detach().clone(), z.detach().clone()
    with torch.no_grad():
        for attempt in range(1, ATTEMPTS + 1):
            if invalid.any():
                v = ((first[invalid] + math.pi) * 1000 * math.e * attempt**1.5) % 1
                z[invalid] = normal.quantile(v)
                found[invalid] = draw(x_next[invalid], z[invalid])
                invalid = found.isnan().any(1)
    if x.requires_grad:  # Recompute without the failures, or their NaN would reach the gradients.
        z = z.where(failed[:, None], first)
        found = found.index_put((~invalid,), draw(x_next[~invalid], z[~invalid]))
    return found, invalid
