"""What a learned model keeps of its systems, in plain numbers: enough to know them again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revgen.errors import RevgenError
from revgen.systems.forward import VectorSystem
from revgen.systems.simulation import PROBE_PATHS, Paths, seeded

PATHS = 16
LEVELS = (0.02, 0.16, 0.5, 0.84, 0.98)
"""The probabilities at which the noise's quantiles are kept."""
STANDARD_ERRORS = 7
"""How far a fresh sample of the same noise may stray at such a quantile."""


class Witness(NamedTuple):
    """A few forward paths and what bounds them, as nested lists.

    Attributes:
        x: The states, (K + 1, PATHS, n).
        u: The noise of each step, (PATHS, m).
        quantiles: Of each step's noise at `LEVELS`, (levels, m).
        bounds: Of each state, (K + 1, 2, n). They are strings, as JSON has no infinity.
    """

    x: list[Any]
    u: list[Any]
    quantiles: list[Any]
    bounds: list[Any]

    @classmethod
    def of(cls, systems: Sequence[VectorSystem], paths: Paths, bounds: list[Tensor]) -> "Witness":
        """From the paths that `probe` gave, and their `state_bounds`.

        The first states are shuffled quantiles of each coordinate, so no user's row is given away.
        """
        first = paths.x[0].double()
        chances = torch.rand(PATHS, first.shape[1], generator=torch.Generator())
        quantiles = first.quantile((torch.arange(PATHS).to(first) + 0.5) / PATHS, 0)
        x, u = [quantiles.gather(0, chances.argsort(0))], [n[:PATHS].double() for n in paths.u]
        for system, noise in zip(systems, u, strict=True):
            x.append(system.f(x[-1], noise))
        return cls(
            [state.tolist() for state in x],
            [noise.tolist() for noise in u],
            [noise.quantile(noise.new_tensor(LEVELS), 0).tolist() for noise in paths.u],
            [[list(map(str, end)) for end in ends.tolist()] for ends in bounds],
        )

    def step(self, k: int) -> tuple[Tensor, Tensor, Tensor]:
        """x_k, u_k and x_{k+1}."""
        return _tensor(self.x[k]), _tensor(self.u[k]), _tensor(self.x[k + 1])

    def ends(self, k: int) -> Tensor:
        """The bounds of x_k, (2, n)."""
        return _tensor([list(map(float, end)) for end in self.bounds[k]])

    def check(self, systems: Sequence[VectorSystem]) -> None:
        """Refuse systems, with noise of the right sizes, that are not the ones witnessed."""
        for k, system in enumerate(systems):
            for part, is_same in ("f", self._has_f), ("noise", self._has_noise):
                if not is_same(k, system):
                    raise RevgenError(
                        f"System {k} has another {part} than step {k} of the model had. Give the "
                        "systems that it was trained on, in the same order."
                    )

    def _has_f(self, k: int, system: VectorSystem) -> bool:
        """To within the rounding of parameters in float32."""
        x, u, x_next = self.step(k)
        allowed = 1e-5 * (x_next - x_next.median(0).values).abs().median(0).values
        return system.n in (None, x.shape[1]) and bool(
            ((system.f(x, u) - x_next).abs() <= allowed + 1e-6 * x_next.abs()).all()
        )

    def _has_noise(self, k: int, system: VectorSystem) -> bool:
        """By its law, since a seed need not give the same draws on another machine."""
        with seeded(1):
            u = system.noise.sample(PROBE_PATHS)
        level, quantiles = _tensor(LEVELS)[:, None], _tensor(self.quantiles[k])
        allowed = STANDARD_ERRORS * (2 * level * (1 - level) / PROBE_PATHS).sqrt()
        return bool((((u[:, None] <= quantiles).double().mean(0) - level).abs() <= allowed).all())


def _tensor(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)
