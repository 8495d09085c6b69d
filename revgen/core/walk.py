"""Conditioners, which give the law of u group by group, and the walk that runs them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import Any, Protocol, TypeAlias, TypeVar

import torch
from torch import Tensor

from revgen.core import normal
from revgen.errors import RevgenError


class Law(Protocol):
    """Independent scalar laws with continuous cdfs F, one for each entry of a group."""

    def encode(self, u: Tensor) -> Tensor:
        """z = Phi^-1(F(u))."""

    def decode(self, z: Tensor) -> Tensor:
        """The inverse of `encode`."""

    def log_prob(self, u: Tensor) -> Tensor:
        """log F'(u)."""


L = TypeVar("L")
R = TypeVar("R")
Index: TypeAlias = tuple[Any, ...]
Groups: TypeAlias = Generator[tuple[Index, L], Tensor, R]
"""Yields each group's index and law, is sent that group's values, and may return a by-product."""


def walk(groups: Groups[L, R], choose: Callable[[Index, L], Tensor]) -> R:
    """Run a conditioner to its end, with the values that `choose` gives for each group.

    Training, likelihood, encoding and sampling differ only in `choose`.
    """
    try:
        index, law = next(groups)
        while True:
            index, law = groups.send(choose(index, law))
    except StopIteration as end:
        return end.value


class Conditioner(ABC):
    """The law of u given x_next, as a product of scalar laws: Theorem 4's h and its inverse.

    The law of a chain's first state is a conditioner too, with no x_next.
    """

    event_dims = 1
    """How many trailing axes make up one u."""

    @abstractmethod
    def groups(self, x_next: Any) -> Groups[Law, Any]:
        """The law of each group of entries in turn, given x_next and the earlier groups."""

    def to_entries(self, u: Tensor) -> Tensor:
        """u in the orthonormal basis whose entries the groups index. z is laid out likewise."""
        return u

    def from_entries(self, entries: Tensor) -> Tensor:
        """The inverse of `to_entries`."""
        return entries

    @staticmethod
    def widen(z: Tensor) -> Tensor:
        """z in the type that u must have for g to undo a long step, where x_next and u cancel."""
        return z

    @staticmethod
    def to_normal(v: Tensor) -> Tensor:
        """z = Phi^-1(v), for uniform noise that a user gave."""
        if not v.is_floating_point() or not ((v >= 0) & (v <= 1)).all():
            raise RevgenError(
                f"v must be floats between 0 and 1, but it is {v.dtype} from {v.min():g} to "
                f"{v.max():g}. Draw it with torch.rand."
            )
        return normal.quantile(v)

    def encode(self, x_next: Tensor | None, u: Tensor) -> Tensor:
        """z = Phi^-1(h(x_next, u))."""
        return self.teacher_force(x_next, u, lambda law, values: law.encode(values))[0]

    def log_prob(self, x_next: Tensor | None, u: Tensor) -> Tensor:
        """log p(u | x_next), summed over the entries of each u."""
        (terms,) = self.teacher_force(x_next, u, lambda law, values: law.log_prob(values))
        return terms.flatten(-self.event_dims).sum(-1)

    def decode(self, x_next: Tensor | None, z: Tensor) -> Tensor:
        """u = psi(x_next, Phi(z)), the inverse of `encode`."""
        z = z if x_next is None else z.to(x_next)
        entries = torch.empty_like(z)

        def invert(index: Index, law: Law) -> Tensor:
            entries[index] = values = law.decode(z[index])
            return values

        walk(self.groups(x_next), invert)
        return self.from_entries(entries)

    def teacher_force(
        self, x_next: Tensor | None, u: Tensor, *measures: Callable[[Any, Tensor], Tensor]
    ) -> list[Tensor]:
        """Each measure of a group's law and values, for all the entries of u, in one walk."""
        entries, results = self.to_entries(u), [torch.empty_like(u) for _ in measures]

        def tell(index: Index, law: Law) -> Tensor:
            for result, measure in zip(results, measures, strict=True):
                result[index] = measure(law, entries[index])
            return entries[index]

        walk(self.groups(x_next), tell)
        return results


def with_gradient(law: Law, u: Tensor, z: Tensor, orders: int) -> Tensor:
    """A u that was solved without gradients, with the implicit derivatives of encode(u) = z.

    Each Newton step of length 0 carries one more order of them.
    """
    with torch.no_grad():
        du_dz = (normal.log_pdf(z) - law.log_prob(u)).exp().nan_to_num()
    for _ in range(orders):
        gap = z - law.encode(u)
        u = u + (gap - gap.detach()) * du_dz
    return u
