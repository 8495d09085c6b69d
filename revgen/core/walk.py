"""Conditioners, which model the noise u autoregressively, and `walk`, the loop that runs them.

A conditioner splits the entries of u into ordered groups. Given x_next and the earlier groups, the
entries of one group are independent. It is written as a generator that yields each group's
distribution and is sent that group's values, so the same code serves sampling, where the values are
drawn, and teacher forcing, where they are the true ones.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import Any, Protocol

import torch
from torch import Tensor

from revgen.core import normal
from revgen.errors import RevgenError


class Law(Protocol):
    """The distribution of one group: independent scalars, each with a continuous cdf F."""

    def encode(self, u: Tensor) -> Tensor:
        """Return z = Phi^-1(F(u)), elementwise."""

    def decode(self, z: Tensor) -> Tensor:
        """Return the u that `encode` maps to z."""

    def log_prob(self, u: Tensor) -> Tensor:
        """Return the log density, log F'(u), elementwise."""


type Index = tuple[Any, ...]
type Groups[L, R] = Generator[tuple[Index, L], Tensor, R]
"""A generator that yields (index, law) for each group and is sent that group's values.

It may return an extra result at its end, which `walk` passes on.
"""


def walk[L, R](groups: Groups[L, R], choose: Callable[[Index, L], Tensor]) -> R:
    """Run a conditioner's generator to its end, sending it `choose(index, law)` for each group.

    Training, likelihood, encoding and sampling differ only in `choose`.
    """
    try:
        index, law = next(groups)
        while True:
            index, law = groups.send(choose(index, law))
    except StopIteration as end:
        return end.value


class Conditioner(ABC):
    """The distribution of u given x_next, factorised into scalar conditionals.

    Subclasses implement `groups`, and inherit the density, the conditional cdfs (the h of the
    paper's Theorem 4) and their inverse. The distribution of the state that a chain starts from is
    a conditioner too, with `x_next=None`.
    """

    event_dims = 1
    """The number of trailing axes that make up one u."""

    @abstractmethod
    def groups(self, x_next: Any) -> Groups[Law, Any]:
        """Yield (index, law) for each group, given x_next and the earlier groups' values."""

    def to_entries(self, u: Tensor) -> Tensor:
        """Transform u to the orthonormal basis that the groups index. z is in that basis too."""
        return u

    def from_entries(self, entries: Tensor) -> Tensor:
        """Invert `to_entries`."""
        return entries

    @staticmethod
    def to_working_dtype(z: Tensor) -> Tensor:
        """Cast z to the dtype in which u should be computed.

        In a long step x_next and u nearly cancel in g, so u may need more precision than x.
        """
        return z

    @staticmethod
    def to_normal(v: Tensor) -> Tensor:
        """Validate a user's uniform noise v, and return z = Phi^-1(v)."""
        if not v.is_floating_point() or not ((v >= 0) & (v <= 1)).all():
            raise RevgenError(
                f"v must be floats between 0 and 1, but it is {v.dtype} from {v.min():g} to "
                f"{v.max():g}. Draw it with torch.rand."
            )
        return normal.quantile(v)

    def encode(self, x_next: Tensor | None, u: Tensor) -> Tensor:
        """Map u to z = Phi^-1(h(x_next, u)), which is standard normal if the model is right."""
        return self.teacher_force(x_next, u, lambda law, values: law.encode(values))[0]

    def log_prob(self, x_next: Tensor | None, u: Tensor) -> Tensor:
        """Return log p(u | x_next), summed over the entries of each u."""
        (terms,) = self.teacher_force(x_next, u, lambda law, values: law.log_prob(values))
        return terms.flatten(-self.event_dims).sum(-1)

    def decode(self, x_next: Tensor | None, z: Tensor) -> Tensor:
        """Map z to u = psi(x_next, Phi(z)), one group after another. This inverts `encode`."""
        z = z if x_next is None else z.to(x_next)
        entries = torch.empty_like(z)

        def invert(index: Index, law: Law) -> Tensor:
            entries[index] = values = law.decode(z[index])
            return values

        walk(self.groups(x_next), invert)
        return self.from_entries(entries)

    def teacher_force(
        self, x_next: Tensor | None, u: Tensor, *functions: Callable[[Any, Tensor], Tensor]
    ) -> list[Tensor]:
        """Run the conditioner once on the true u, and call each `function(law, values)` per group.

        Returns:
            One tensor for each function, shaped like u and in the basis of `to_entries`.
        """
        entries, results = self.to_entries(u), [torch.empty_like(u) for _ in functions]

        def true_values(index: Index, law: Law) -> Tensor:
            for result, function in zip(results, functions, strict=True):
                result[index] = function(law, entries[index])
            return entries[index]

        walk(self.groups(x_next), true_values)
        return results


def with_gradient(law: Law, u: Tensor, z: Tensor, orders: int) -> Tensor:
    """Attach gradients to a solution u of `law.encode(u) = z` that was found without them.

    This is implicit differentiation. Each pass of the loop is a Newton step whose value is zero, so
    it leaves u unchanged but makes one more order of derivatives correct.
    """
    with torch.no_grad():
        du_dz = (normal.log_pdf(z) - law.log_prob(u)).exp().nan_to_num()
    for _ in range(orders):
        gap = z - law.encode(u)
        u = u + (gap - gap.detach()) * du_dz
    return u
