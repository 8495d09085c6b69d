"""The density of a state that quadrature has propagated, tabulated for the next step to read.

log p is interpolated by local polynomials on a grid that is even in asinh((x - centre) / spread).
The grid covers a sample, and grows until the density at its edges is negligible. It is then refined
until its differences of high order, which measure the error of interpolation, meet the tolerance.
"""

import copy
import dataclasses
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from revgen.errors import RevgenError
from revgen.systems.exact.quadrature import Accuracy, Quadrature
from revgen.systems.laws import bulk

STENCIL = 12
ERROR_FACTOR = math.prod(j + 0.5 for j in range(STENCIL // 2)) ** 2 / math.factorial(STENCIL)
DEPTH = {1: 120, 2: 45}
"""How far log p falls from its peak to the edge of the grid, for each size of state."""
MAX_NODES = {1: 2**17, 2: 2**13}
"""For each size of noise, which sets the cost of a node."""
EVEN_SPREADS = 12
"""Within this many spreads of the centre the grid is nearly even. Beyond, it is geometric."""
FIRST_SPACING, WIDEST = 0.05, 9.5
FALL_BEYOND = 100.0
"""Beyond the grid, log p falls this much for each unit of asinh."""


class Table:
    """log p'(x_next) of a step, given a sample of x_next.

    Attributes:
        accuracy: The step's own, with this table's losses added.
    """

    def __init__(self, step: Quadrature, sample: Tensor) -> None:
        self.centre, spread = bulk(sample)
        self.spread, n, before = EVEN_SPREADS * spread, step.n, step.accuracy
        self.spacing = torch.full((n,), FIRST_SPACING, dtype=torch.float64)
        place = self._place(sample).clamp(-WIDEST, WIDEST) / self.spacing
        low, high = place.amin(0).floor().clamp(max=-8), place.amax(0).ceil().clamp(min=8)
        self.first = low * self.spacing
        self.values = sample.new_full((high - low + 1).long().tolist(), math.nan)
        # Nodes far out may rest on the last table's edge. The floor accounts for them.
        step = copy.copy(step)
        step.accuracy = Accuracy(before.tolerance)
        log_floor = max(self._grow(step), before.log_floor)
        error = self._refine(step, log_floor)
        self._check_mass(log_floor, before.inherited + error + before.tolerance)
        self.accuracy = dataclasses.replace(
            before, inherited=before.inherited + error, log_floor=log_floor
        )
        nodes = np.arange(STENCIL) - (STENCIL - 1) / 2
        self._to_weights = torch.tensor(np.linalg.inv(np.vander(nodes, increasing=True)))

    def log_prob(self, x: Tensor) -> Tensor:
        """log p(x) for rows x."""
        place = (self._place(x) - self.first) / self.spacing
        last = place.new_tensor(self.values.shape) - 1
        inside = place.clamp(min=0).minimum(last)
        corner = (
            (inside.detach().floor() - (STENCIL // 2 - 1)).clamp(min=0).minimum(last - STENCIL + 1)
        )
        windows = self.values
        for axis in range(x.shape[1]):
            windows = windows.unfold(axis, STENCIL, 1)
        values = windows[corner.long().unbind(1)]
        for offset in (inside - corner - (STENCIL - 1) / 2).unbind(1):
            weights = torch.linalg.vander(offset, N=STENCIL) @ self._to_weights
            values = torch.einsum("ni...,ni->n...", values, weights)
        return values - FALL_BEYOND * (place - inside).abs() @ self.spacing

    def _place(self, x: Tensor) -> Tensor:
        return ((x - self.centre) / self.spread).asinh()

    def _check_mass(self, log_floor: float, error: float) -> None:
        place = self.first + self.spacing * torch.ones_like(self.values).nonzero()
        cells = (self.spread * self.spacing * place.cosh()).prod(1)
        mass = float(self.values.flatten().exp() @ cells)
        if not abs(mass - 1) <= 1e-6 + 10 * (error + math.exp(log_floor) * cells.sum()):
            raise RevgenError(
                f"The table of the next state's density has the mass {mass:.7g}, so it misses a "
                "narrow or distant mode. Take fewer steps, or use learn_reversal."
            )

    @torch.no_grad()
    def _fill(self, step: Quadrature) -> None:
        missing = self.values.isnan()
        x = self.centre + self.spread * (self.first + self.spacing * missing.nonzero()).sinh()
        try:
            self.values[missing] = step.log_marginal(x)
        except RevgenError as error:
            raise RevgenError(
                f"The next state's density, which must be positive everywhere, cannot be "
                f"tabulated. {error}"
            ) from error

    def _grow(self, step: Quadrature) -> float:
        """Widen the grid, and return the highest log p on its edges."""
        while True:
            self._fill(step)
            axes = range(self.values.ndim)
            edges = torch.tensor([[self.values.select(i, e).max() for e in (0, -1)] for i in axes])
            last = self.first + self.spacing * (self.first.new_tensor(self.values.shape) - 1)
            room = torch.stack([self.first, last], 1).abs() < WIDEST
            more = ((edges > self.values.max() - DEPTH[step.n]) & room).long()
            more *= min(self.values.shape) // 8
            if not more.any():
                return max(float(edges.max()), float(self.values.max()) - DEPTH[step.n])
            self.values = F.pad(self.values, more.flip(0).flatten().tolist(), value=math.nan)
            self.first = self.first - more[:, 0] * self.spacing

    def _refine(self, step: Quadrature, log_floor: float) -> float:
        """Halve the spacing, and return the relative error that is left."""
        tolerance = step.accuracy.tolerance
        while True:
            errors = []
            for axis in range(self.values.ndim):
                error = ERROR_FACTOR * self.values.diff(STENCIL, axis).abs()
                middle = self.values.narrow(axis, STENCIL // 2, error.shape[axis])
                errors.append(float((error / (1 + (log_floor - middle).exp() / tolerance)).max()))
            if max(errors) <= tolerance:
                return sum(errors)
            # Even a smooth density gains only STENCIL bits from each halving.
            halvings = sum(math.ceil(math.log2(max(1, e / tolerance)) / STENCIL) for e in errors)
            if self.values.numel() * 2**halvings > MAX_NODES[step.m]:
                raise RevgenError(
                    f"The next state's density is too intricate to tabulate within the tolerance "
                    f"{tolerance:g}. Raise it, say to 1e-4, or use learn_reversal."
                )
            axis = errors.index(max(errors))
            spaced = torch.stack([self.values, torch.full_like(self.values, math.nan)], axis + 1)
            spaced = spaced.flatten(axis, axis + 1)
            self.values = spaced.narrow(axis, 0, spaced.shape[axis] - 1).contiguous()
            self.spacing[axis] /= 2
            self._fill(step)
