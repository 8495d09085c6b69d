"""A numerical fingerprint of the systems that a model was trained on.

A saved model contains no code, so the user supplies the systems again. A few stored paths are
enough to detect the wrong ones.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revgen.errors import RevgenError
from revgen.systems.forward import VectorSystem
from revgen.systems.simulation import PROBE_PATHS, Paths, seeded

PATHS = 16
PROBABILITIES = (0.02, 0.16, 0.5, 0.84, 0.98)
"""The probabilities at which the noise's quantiles are stored."""
STANDARD_ERRORS = 7
"""How far a fresh sample of the same noise may deviate at those quantiles."""


class Witness(NamedTuple):
    """A few forward paths, with noise quantiles and state bounds, as nested lists for JSON.

    Attributes:
        x: The states, (K + 1, PATHS, n).
        u: For each step, the noise, (PATHS, m).
        quantiles: For each step, the noise's quantiles, (len(PROBABILITIES), m).
        bounds: The bounds of each state, (K + 1, 2, n), as strings because JSON has no infinity.
    """

    x: list[Any]
    u: list[Any]
    quantiles: list[Any]
    bounds: list[Any]

    @classmethod
    def of(cls, systems: Sequence[VectorSystem], paths: Paths, bounds: list[Tensor]) -> "Witness":
        """Build a witness from the paths that `probe` gave, and their `state_bounds`.

        The initial states are shuffled quantiles of each coordinate, so that no row of the user's
        data is stored.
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
            [noise.quantile(noise.new_tensor(PROBABILITIES), 0).tolist() for noise in paths.u],
            [[list(map(str, end)) for end in ends.tolist()] for ends in bounds],
        )

    def step(self, k: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the stored x_k, u_k and x_{k+1}."""
        return _tensor(self.x[k]), _tensor(self.u[k]), _tensor(self.x[k + 1])

    def ends(self, k: int) -> Tensor:
        """Return the bounds of x_k, (2, n)."""
        return _tensor([list(map(float, end)) for end in self.bounds[k]])

    def check(self, systems: Sequence[VectorSystem]) -> None:
        """Raise an error if a system has another f or noise. The noise sizes must match already."""
        for k, system in enumerate(systems):
            for part, is_same in ("f", self._has_f), ("noise", self._has_noise):
                if not is_same(k, system):
                    raise RevgenError(
                        f"System {k} has another {part} than step {k} of the model had. Give the "
                        "systems that it was trained on, in the same order."
                    )

    def _has_f(self, k: int, system: VectorSystem) -> bool:
        """Whether f reproduces the stored step, allowing for parameters rounded to float32."""
        x, u, x_next = self.step(k)
        allowed = 1e-5 * (x_next - x_next.median(0).values).abs().median(0).values
        return system.n in (None, x.shape[1]) and bool(
            ((system.f(x, u) - x_next).abs() <= allowed + 1e-6 * x_next.abs()).all()
        )

    def _has_noise(self, k: int, system: VectorSystem) -> bool:
        """Compare quantiles, since the same seed may give other draws on another machine."""
        with seeded(1):
            u = system.noise.sample(PROBE_PATHS)
        p, quantiles = _tensor(PROBABILITIES)[:, None], _tensor(self.quantiles[k])
        allowed = STANDARD_ERRORS * (2 * p * (1 - p) / PROBE_PATHS).sqrt()
        return bool((((u[:, None] <= quantiles).double().mean(0) - p).abs() <= allowed).all())


def _tensor(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)
