"""Flattening a user's batches of vectors (..., n) into rows, and conditioners that work on rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from revgen.core import normal
from revgen.core.tensors import as_floats
from revgen.core.walk import Conditioner
from revgen.errors import RevgenError
from revgen.systems.laws import VectorLaw


def as_rows(**named: tuple[Any, int | None]) -> tuple[list[Tensor], torch.Size]:
    """Validate and broadcast each name=(value, size), and flatten it to rows (N, size).

    Returns:
        The rows, all in one dtype, and the batch shape to restore afterwards.
    """
    tensors = {name: as_floats(name, value) for name, (value, _) in named.items()}
    for name, x in tensors.items():
        size = named[name][1]
        if x.ndim == 0 or size not in (None, x.shape[-1]):
            raise RevgenError(
                f"{name} has the shape {tuple(x.shape)}, but must be (..., {size or 'n'}), with "
                "the entries of each vector on the last axis."
            )
    try:
        batch = np.broadcast_shapes(*(x.shape[:-1] for x in tensors.values()))
    except ValueError:
        shapes = " and ".join(f"{name} {tuple(x.shape)}" for name, x in tensors.items())
        raise RevgenError(f"The batch shapes of {shapes} do not broadcast.") from None
    like = max(tensors.values(), key=lambda x: (x.shape[-1] > 0, x.element_size()))
    rows = [x.to(like).expand(*batch, -1).unsqueeze(0).flatten(0, -2) for x in tensors.values()]
    return rows, torch.Size(batch)


class VectorConditioner(Conditioner):
    """A conditioner for x_next (..., n) and u (..., m).

    Whatever the user passes, `groups` receives a chunk of rows in float64 on the CPU.

    Attributes:
        n, m: The sizes of x_next and u. The conditioner that starts a chain has n = 0.
        chunk: The number of rows that are processed at a time.
    """

    n: int
    m: int
    chunk: int

    @staticmethod
    def to_working_dtype(z: Tensor) -> Tensor:
        return as_floats("z", z).double()

    def encode(self, x_next: Tensor | None, u: Tensor) -> Tensor:
        return self.by_rows(super().encode, x_next, u=u)

    def decode(self, x_next: Tensor | None, z: Tensor) -> Tensor:
        return self.by_rows(super().decode, x_next, z=z)

    def log_prob(self, x_next: Tensor | None, u: Tensor) -> Tensor:
        return self.by_rows(super().log_prob, x_next, u=u)

    @staticmethod
    def to_normal(v: Tensor) -> Tensor:
        """Refuse v = 0 or 1, where psi is infinite, except the 0 that float32 `rand` can draw."""
        v = as_floats("v", v)
        if not (((v >= 0) if v.dtype == torch.float32 else (v > 0)) & (v < 1)).all():
            raise RevgenError(
                f"v must lie strictly between 0 and 1, but runs from {v.min():g} to {v.max():g}. "
                "Draw it with torch.rand, or give z = Phi^-1(v) to decode."
            )
        return normal.quantile(v)

    def start_from(self, law: Distribution) -> Conditioner:
        """Wrap a distribution of x_next as the start of a chain whose last step is this one."""
        from revgen.systems.exact.marginals import as_conditioner  # Avoids a circular import.

        start = VectorLaw("start", law)
        if start.size != self.n:
            raise RevgenError(f"start has {start.size} entries, but the last state has {self.n}.")
        return as_conditioner(start)

    def by_rows(self, function: Callable[..., Tensor], x_next: Any, **of_size_m: Any) -> Tensor:
        """Apply a function of rows to batches in chunks, and restore their shape and dtype."""
        rows, batch = as_rows(
            x_next=(x_next if self.n else torch.empty(0), self.n),
            **{name: (value, self.m) for name, value in of_size_m.items()},
        )
        working = [x.to("cpu", torch.float64) for x in rows]
        chunks = zip(*(x.split(self.chunk) for x in working), strict=True)
        result = torch.cat([function(*chunk) for chunk in chunks])
        return result.to(rows[0]).view((*batch, *result.shape[1:]))
