"""The reverse step x = a(x_next, v), and chains of such steps."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from torch import Tensor
from torch.distributions import Distribution

from revgen.core.walk import Conditioner
from revgen.errors import RevgenError

C = TypeVar("C", bound=Conditioner, covariant=True)


class System(Protocol):
    """One forward step that can be undone when its noise is known."""

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        """x_next = f(x, u)."""

    def undo(self, x_next: Tensor, u: Tensor) -> Tensor:
        """x = g(x_next, u)."""


@dataclass(frozen=True)
class ReverseStep(Generic[C]):
    """The exact reversal of one forward step, for the law of u that the conditioner gives."""

    system: System
    conditioner: C

    def encode(self, x_next: Tensor, u: Tensor) -> Tensor:
        """The paper's h, as z = Phi^-1(v)."""
        return self.conditioner.encode(x_next, u)

    def decode(self, x_next: Tensor, z: Tensor) -> Tensor:
        """The paper's psi: the u that `encode` takes to z."""
        return self.conditioner.decode(x_next, z)

    def log_prob(self, x_next: Tensor, u: Tensor) -> Tensor:
        """log p(u | x_next)."""
        return self.conditioner.log_prob(x_next, u)

    def __call__(self, x_next: Tensor, v: Tensor) -> Tensor:
        """The paper's a: x = g(x_next, psi(x_next, v)), for uniform v."""
        return self.back(x_next, self.conditioner.to_normal(v))

    def back(self, x_next: Tensor, z: Tensor) -> Tensor:
        """The same x from z = Phi^-1(v), which keeps the tails."""
        return self.system.undo(x_next, self.decode(x_next, self.conditioner.widen(z)))


@dataclass(frozen=True, init=False)
class Chain(Generic[C]):
    """Reverse steps, and the law of the state that they start from.

    `chain[k]` takes x_{k+1} to x_k, so the steps run from last to first. Noise comes as a
    sequence of blocks in the order of use: one for the first state, then one for each step.
    `start` is a conditioner with no x_next or, for steps on vectors, a torch distribution.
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
        """A draw of x_0 from blocks of uniform noise."""
        return self.decode([self.start.to_normal(block) for block in v])

    def decode(self, z: Sequence[Tensor]) -> Tensor:
        """x_0 from blocks of z, by each step's `back`. It replays the path given to `encode`."""
        return deque(self.states(z), maxlen=1)[0]

    def states(self, z: Sequence[Tensor]) -> Iterator[Tensor]:
        """x_K and each earlier state in turn, from blocks of z."""
        if len(z) != len(self) + 1:
            raise RevgenError(
                f"A chain of {len(self)} steps takes {len(self) + 1} blocks of noise, not "
                f"{len(z)}. Put the blocks on the first axis, or in a list."
            )
        yield (x := self.start.decode(None, z[0]))
        for step, block in zip(reversed(self.steps), z[1:], strict=True):
            yield (x := step.back(x, block))

    def encode(self, x: Tensor, u: Sequence[Tensor]) -> list[Tensor]:
        """The blocks of z of the forward path that starts at x and has the noise u_0, u_1, ..."""
        if len(u) != len(self):
            raise RevgenError(f"A chain of {len(self)} steps takes as many u, not {len(u)}.")
        z = []
        for step, noise in zip(self.steps, u, strict=True):
            x = step.system(x, noise)
            z.append(step.encode(x, noise))
        return [self.start.encode(None, x), *reversed(z)]
