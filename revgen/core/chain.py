"""The reverse step x = a(x_next, v), and chains of such steps."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor
from torch.distributions import Distribution

from revgen.core.walk import Conditioner
from revgen.errors import RevgenError


class System(Protocol):
    """A forward step that can be undone exactly if its noise u is known."""

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        """Apply the step: x_next = f(x, u)."""

    def undo(self, x_next: Tensor, u: Tensor) -> Tensor:
        """Recover x = g(x_next, u)."""


@dataclass(frozen=True)
class ReverseStep[C: Conditioner]:
    """One reverse step: draw u given x_next from the conditioner, then undo the forward step.

    The step is exact if the conditioner gives the true distribution of u.
    """

    system: System
    conditioner: C

    def encode(self, x_next: Tensor, u: Tensor) -> Tensor:
        """Map the forward noise u to z = Phi^-1(v), where v = h(x_next, u) is its cdf value."""
        return self.conditioner.encode(x_next, u)

    def decode(self, x_next: Tensor, z: Tensor) -> Tensor:
        """Map z back to u. This is the paper's psi, and the inverse of `encode`."""
        return self.conditioner.decode(x_next, z)

    def log_prob(self, x_next: Tensor, u: Tensor) -> Tensor:
        """Return log p(u | x_next)."""
        return self.conditioner.log_prob(x_next, u)

    def __call__(self, x_next: Tensor, v: Tensor) -> Tensor:
        """The paper's a: from uniform v, return x = g(x_next, psi(x_next, v))."""
        return self.back(x_next, self.conditioner.to_normal(v))

    def back(self, x_next: Tensor, z: Tensor) -> Tensor:
        """Like calling the step, but from z = Phi^-1(v), which stays accurate in the tails."""
        return self.system.undo(x_next, self.decode(x_next, self.conditioner.to_working_dtype(z)))


@dataclass(frozen=True, init=False)
class Chain[C: Conditioner]:
    """A sequence of reverse steps, and the distribution of the state x_K that sampling starts from.

    `chain[k]` takes x_{k+1} to x_k, so sampling runs the steps from last to first. The noise is a
    sequence of K + 1 tensors ("blocks") in the order of use: one for x_K, then one for each step.

    Args:
        steps: The K reverse steps, in the order of the forward process.
        start: A conditioner that takes no x_next. Steps on vectors also accept a torch
            distribution.
    """

    steps: tuple[ReverseStep[C], ...]
    start: Conditioner

    def __init__(self, steps: Iterable[ReverseStep[C]], start: Conditioner | Distribution) -> None:
        found = tuple(steps) if isinstance(steps, Iterable) else (steps,)
        if not all(hasattr(step, "back") for step in found):
            raise RevgenError("steps must be a list of ReverseStep, such as [chain[0], chain[1]].")
        last = getattr(found[-1], "conditioner", None) if found else None
        if isinstance(start, Distribution) and (start_from := getattr(last, "start_from", None)):
            start = start_from(start)
        if not hasattr(start, "decode"):
            raise RevgenError(
                f"start cannot be a {type(start).__name__}. Give a Conditioner, such as another "
                "chain's start. Steps on vectors also take a torch distribution."
            )
        object.__setattr__(self, "steps", found)
        object.__setattr__(self, "start", start)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, k: int) -> ReverseStep[C]:
        return self.steps[k]

    def __iter__(self) -> Iterator[ReverseStep[C]]:
        return iter(self.steps)

    def __call__(self, v: Sequence[Tensor]) -> Tensor:
        """Sample x_0 from blocks of uniform noise."""
        return self.decode([self.start.to_normal(block) for block in v])

    def decode(self, z: Sequence[Tensor]) -> Tensor:
        """Compute x_0 from blocks of z. Given the result of `encode`, it reproduces that x_0."""
        return deque(self.states(z), maxlen=1)[0]

    def states(self, z: Sequence[Tensor]) -> Iterator[Tensor]:
        """Yield x_K and then each earlier state, down to x_0, from blocks of z."""
        if len(z) != len(self) + 1:
            raise RevgenError(
                f"A chain of {len(self)} steps takes {len(self) + 1} blocks of noise, not "
                f"{len(z)}. Put the blocks on the first axis, or in a list."
            )
        yield (x := self.start.decode(None, z[0]))
        yield from self.states_from(x, z[1:])

    def states_from(self, x: Tensor, z: Sequence[Tensor]) -> Iterator[Tensor]:
        """The states that follow a given x_K = x, from one block of z for each step."""
        for step, block in zip(reversed(self.steps), z, strict=True):
            yield (x := step.back(x, block))

    def encode(self, x: Tensor, u: Sequence[Tensor]) -> list[Tensor]:
        """Run x forward with the noise u_0, u_1, ..., and return the blocks of z of that path."""
        if len(u) != len(self):
            raise RevgenError(f"A chain of {len(self)} steps takes as many u, not {len(u)}.")
        z = []
        for step, noise in zip(self.steps, u, strict=True):
            x = step.system(x, noise)
            z.append(step.encode(x, noise))
        return [self.start.encode(None, x), *reversed(z)]
