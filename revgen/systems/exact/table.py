"""An interpolation table of a state's density, so that the next step need not nest its integrals.

Each axis of the state's `Coordinates` is cut into intervals (panels). On each product of panels,
log p is the polynomial through Chebyshev nodes. Panels are added at the edges until the density is
negligible there or the coordinates reach their limits, and log p is extrapolated linearly beyond. A
panel is halved while its last Chebyshev coefficients, which estimate the interpolation error, are
too large.
"""

import dataclasses
import math

import numpy as np
import torch
from numpy.polynomial import chebyshev, legendre
from torch import Tensor

from revgen.errors import RevgenError
from revgen.systems.exact.coordinates import Coordinates
from revgen.systems.exact.cubature import ACCEPTABLE_ERROR
from revgen.systems.exact.quadrature import Quadrature

NODES = {1: 17, 2: 13}
"""The number of nodes along each axis of a panel, by the size of the state."""
DEPTH = {1: 120, 2: 45}
"""How far log p falls from its peak to the edge of the table, by the size of the state."""
MAX_NODES = {1: 2**17, 2: 2**14}
"""The largest table, by the size of the noise, which determines the cost of each node."""
MAX_SEARCHES = 4
"""How many times all panels may be halved to find mass that the table has missed."""
FIRST_CUTS = (-4.0, 0.0, 4.0)
STEEP_FALL = 8.0
"""Beyond an edge where the density is negligible, log p falls at least this much per spread."""
NARROW = 0.01
"""A panel narrower than this, as at a kink, may have a proportionally larger error.

That allowance is reduced if the density there is high.
"""
FAR, FAR_WIDTH, FAR_MASS = 12.0, 6.0, 1e-5
"""In a heavy tail beyond t = FAR, a panel at most FAR_WIDTH wide may be off by FAR_MASS in mass.

A smooth tail is accurate by then anyway. One that oscillates for ever, as under x + sin(x) / 2,
could otherwise never meet the tolerance.
"""


class Table:
    """The interpolated log p'(x_next) of a step, built from a sample of x_next and bounds (2, n).

    Attributes:
        accuracy: The step's accuracy with this table's error added, for the next step to inherit.
    """

    def __init__(self, step: Quadrature, sample: Tensor, bounds: Tensor) -> None:
        self.step, self.axes, self.size = step, Coordinates(sample, bounds), NODES[step.n]
        self.nodes = torch.tensor(chebyshev.chebpts2(self.size))
        self.to_chebyshev = torch.tensor(chebyshev.chebvander(self.nodes, self.size - 1)).inverse()
        cuts = sample.new_tensor(FIRST_CUTS)[:, None].clamp(*self.axes.limits)
        self.cuts = [axis.unique() for axis in cuts.T]
        shape = [self.size * (len(axis) - 1) for axis in self.cuts]
        self.values, self.noise = sample.new_full((2, *shape), math.nan)
        self._fill()

        self.faded = faded = self._grow(self.axes.to_t(sample))
        error, before = self._refine(), step.accuracy
        self.accuracy = dataclasses.replace(
            before,
            inherited=before.inherited + error,
            log_floor=self._floor() if faded.any() else before.log_floor,
        )
        _, falls, chords = self._edges()
        falls = falls.where((falls / chords - 1).abs() < 0.2, chords)  # Ignore oscillations.
        self.falls = falls.clamp(min=STEEP_FALL).where(faded, falls)
        self.coefficients = self._powers()

    def log_prob(self, x: Tensor) -> Tensor:
        """Return log p(x) for rows x."""
        panel, offsets, fall = torch.tensor(0), [], x.new_zeros(len(x))
        for t, cuts, falls in zip(self.axes.to_t(x).T, self.cuts, self.falls.T, strict=True):
            inside = t.clamp(cuts[0], cuts[-1])
            i = torch.searchsorted(cuts[1:-1], inside.detach().contiguous())
            panel = panel * (len(cuts) - 1) + i
            offsets.append(2 * (inside - cuts[i]) / cuts.diff()[i] - 1)
            fall = fall + (inside - t).relu() * falls[0] + (t - inside).relu() * falls[1]
        values = self.coefficients[..., panel]
        for offset in offsets:
            values, *lower = reversed(values.unbind())
            for coefficient in lower:
                values = torch.addcmul(coefficient, values, offset)
        outside = ((x <= self.axes.bounds[0]) | (x >= self.axes.bounds[1])).any(1)
        return (values - fall).masked_fill(outside, -math.inf)

    def _node_positions(self, nodes: Tensor) -> list[Tensor]:
        """Map nodes in [-1, 1] into every panel, and return their t along each axis."""
        return [c[:-1, None].lerp(c[1:, None], (nodes + 1) / 2).flatten() for c in self.cuts]

    def _grid(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Return x and log |det dx/dt| on the grid of those positions."""
        t = torch.stack(torch.meshgrid(self._node_positions(nodes), indexing="ij"), -1)
        x, log_slope = self.axes.to_x(t)
        return x, log_slope.sum(-1)

    def _by_panel(self, grid: Tensor, axis: int) -> Tensor:
        """Reshape a grid to (panels, nodes, all other axes) along one axis."""
        return grid.movedim(axis, 0).reshape(len(self.cuts[axis]) - 1, self.size, -1)

    def _mapped(self, grid: Tensor, matrix: Tensor) -> Tensor:
        """Apply a matrix to each panel's values, along every axis."""
        for _ in range(grid.ndim):
            grid = (grid.unflatten(-1, (-1, self.size)) @ matrix.T).flatten(-2).movedim(-1, 0)
        return grid

    def _powers(self) -> Tensor:
        """Return each panel's polynomial as coefficients of powers, (size, ..., panels)."""
        to_powers = np.zeros((self.size, self.size))
        for k in range(self.size):
            to_powers[: k + 1, k] = chebyshev.cheb2poly([0] * k + [1])
        # Apply the two matrices in turn, because their product would lose precision.
        grid = self._mapped(self._mapped(self.values, self.to_chebyshev), torch.tensor(to_powers))
        for axis in range(n := grid.ndim):
            grid = grid.unfold(axis, self.size, self.size)
        return grid.flatten(0, n - 1).movedim(0, -1).contiguous()

    def _floor(self) -> float:
        """Return the negligible level of log p. The peak is located in t, where it is finite."""
        peak = self.values.flatten()[(self.values + self._grid(self.nodes)[1]).argmax()]
        return max(float(peak) - DEPTH[self.step.n], self.step.accuracy.log_floor)

    def _fill(self) -> None:
        """Compute the values that are still missing (NaN) by quadrature."""
        if self.values.numel() > MAX_NODES[self.step.m]:
            raise self._failure()
        missing = self.values.isnan()
        found = self.step.estimate_marginal(self._grid(self.nodes)[0][missing])
        self.values[missing], self.noise[missing] = found
        self.values.masked_fill_(self.values.isinf(), self._floor() - DEPTH[self.step.n])

    def _recut(self, axis: int, more: Tensor) -> None:
        """Add cuts to an axis, and keep the values of the panels that are not divided."""
        old = self.cuts[axis]
        new = self.cuts[axis] = torch.cat([old, more]).unique()
        was = torch.searchsorted(old, new[:-1]).clamp(max=len(old) - 2)
        whole = (old[was] == new[:-1]) & (old[was + 1] == new[1:])
        source = (self.size * was[:, None] + torch.arange(self.size)).flatten()
        self.values, self.noise = (x.index_select(axis, source) for x in (self.values, self.noise))
        self.values.movedim(axis, 0)[~whole.repeat_interleave(self.size)] = math.nan

    def _edges(self) -> Tensor:
        """Return per edge (2, n) the highest log p, and its slopes there and from halfway out."""
        found, outer = [], torch.tensor([0, -1])
        for axis, t in enumerate(self._node_positions(self.nodes)):
            top = self._by_panel(self.values, axis).amax(2).flatten()
            inner = torch.stack([torch.tensor([2, -3]), torch.searchsorted(t, t[outer] / 2)])
            falls = (top[inner] - top[outer]) / (t[inner] - t[outer]).abs()
            found.append(torch.cat([top[outer][None], falls]))
        return torch.stack(found, 2)

    def _grow(self, sample: Tensor) -> Tensor:
        """Extend the table, and return which edges (2, n) have reached a negligible density."""
        outward = sample.new_tensor([[-1], [1]])
        needed, limits = outward * torch.stack(sample.aminmax(dim=0)), outward * self.axes.limits
        while True:
            reach = outward * torch.stack([cuts[[0, -1]] for cuts in self.cuts], 1)
            height, fall, _ = self._edges()
            rest = height - self._floor()
            more = ((rest > 0) | (reach < needed)) & (reach < limits)
            if not more.any():
                return rest <= 0
            width = ((rest + 10) / fall.clamp(min=1e-9)).maximum(needed - reach).clamp(min=0.5)
            edges = outward * (reach + width.minimum(2 * reach)).minimum(limits)
            for axis in range(self.step.n):
                self._recut(axis, edges[more[:, axis], axis])
            self._fill()

    def _refine(self) -> float:
        """Halve panels until they meet the tolerance, and return the remaining relative error."""
        tolerance, searches = self.step.accuracy.tolerance, 0
        while True:
            errors, rough = zip(*map(self._errors, range(self.step.n)), strict=True)
            if not any(panels.any() for panels in rough):
                if not (error := sum(errors)) <= ACCEPTABLE_ERROR + 10 * tolerance:
                    raise self._failure()
                if self._has_all_mass(self.step.accuracy.inherited + error + tolerance):
                    return error
                if (searches := searches + 1) > MAX_SEARCHES:
                    raise RevgenError(
                        "The table of the next state's density lacks some of its mass, in a narrow "
                        "or distant mode or beyond a fold of f. Raise the tolerance, or use "
                        "learn_reversal."
                    )
                rough = tuple(~panels for panels in rough)  # Halve all, to find a missed mode.
            for axis, panels in enumerate(rough):
                self._recut(axis, self.cuts[axis].unfold(0, 2, 1)[panels].mean(1))
            self._fill()

    def _errors(self, axis: int) -> tuple[float, Tensor]:
        """Return the largest error along an axis, and a mask of the panels that need halving."""
        tolerance, width = self.step.accuracy.tolerance, self.cuts[axis].diff()[:, None]
        values, noise, in_t = (
            self._by_panel(grid, axis)
            for grid in (self.values, self.noise, self.values + self._grid(self.nodes)[1])
        )
        error = (self.to_chebyshev[-2:] @ values).abs().sum(1)
        weight = (width / NARROW * in_t.amax(1).relu().exp()).clamp(max=1)
        weight = weight / (1 + (self._floor() - values.amax(1) - error).exp() / tolerance)
        low, high = self.cuts[axis].unfold(0, 2, 1)[..., None].unbind(1)
        far = ((high <= -FAR) & ~self.faded[0, axis]) | ((low >= FAR) & ~self.faded[1, axis])
        misplaced = error.clamp(max=1) * width * in_t.amax(1).exp()
        weight = weight * ~(far & (width <= FAR_WIDTH) & (misplaced < FAR_MASS))
        rough = (weight * error > tolerance) & (error > 4 * noise.amax(1)) & (width > 1e-12)
        return float((weight * error).max()), rough.any(1)

    def _has_all_mass(self, error: float) -> bool:
        """Whether the interpolated density integrates to 1, within this error."""
        nodes, weights = map(torch.tensor, legendre.leggauss(3 * self.size))
        finer = torch.tensor(chebyshev.chebvander(nodes, self.size - 1)) @ self.to_chebyshev
        density = (self._mapped(self.values, finer) + self._grid(nodes)[1]).exp()
        edge = max(density.select(i, end).max() for i in range(density.ndim) for end in (0, -1))
        for cuts in reversed(self.cuts):
            density = density @ (cuts.diff()[:, None] * weights / 2).flatten()
        beyond = 0 if self.faded.all() else 100 * (edge + FAR_MASS)
        return bool(abs(density - 1) <= 1e-6 + 10 * error + beyond)

    def _failure(self) -> RevgenError:
        return RevgenError(
            "The next state's density is too intricate to tabulate within the tolerance "
            f"{self.step.accuracy.tolerance:g}: it ripples, or has a kink or an edge that runs "
            "across the axes. Raise the tolerance, or use learn_reversal."
        )
