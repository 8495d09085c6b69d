"""Adaptive integration of a batch of positive functions, in log space, in up to three dimensions.

Each function (a row) has its own partition into boxes, and each box uses a Gauss-Lobatto rule along
every axis. That rule has nodes on the box's faces, so a jump or a kink near a face is not missed. A
box that extends to infinity maps its nodes by t / (1 - t), and halving it doubles the extent of its
finite half. Boxes are halved until a row's estimated errors sum to less than the tolerance, or are
dominated by the rounding of u.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.polynomial import legendre
from torch import Tensor

from revgen.errors import RevgenError

NODES = 17
MAX_BOXES = 4096
FEW_BOXES = 256
"""The lower limit for a row with no mass so far, or with an acceptable error if not `strict`."""
MAX_HALVINGS = 120
CHUNK_NODES = 2**16
ROUNDING = 1e-14
"""The relative error of log f, which limits the accuracy of very small masses."""
NODE_ROUNDING = 4e-15
"""The nodes are rounded, so a box's relative error is at least NODE_ROUNDING |u| / width."""
ACCEPTABLE_ERROR = 1e-4
"""The relative error beyond the tolerance that is accepted if rounding prevents better."""
FIRST_EDGES = (-math.inf, -4.0, 0.0, 4.0, math.inf)
"""The edges of the initial boxes along each axis, in spreads from the centre."""


class Axes(NamedTuple):
    """Prior knowledge of the integrands along each axis. Every field has the shape (d,).

    Attributes:
        low, high: The limits of integration, which may be infinite.
        centre, spread: The typical location and scale of the mass.
        reach: How far from the centre, or from a row's hint, to search for narrow modes.
        curvature: The largest typical second derivative of -log f, or 1 / width^2 of the narrowest
            mode.
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    spread: Tensor
    reach: Tensor
    curvature: Tensor


class Boxes(NamedTuple):
    """The boxes of all rows, in flat tensors with one entry per box.

    Attributes:
        row: The function that the box belongs to.
        low, high: Its corners, (boxes, d).
        log_mass, log_error: The logs of its integral and of that integral's estimated error.
        axis: The axis with the largest error, along which it would be halved.
        log_face: The log of the integral over its lower face on the first axis.
    """

    row: Tensor
    low: Tensor
    high: Tensor
    log_mass: Tensor
    log_error: Tensor
    axis: Tensor
    log_face: Tensor


def log_sum_by(group: Tensor, logs: Tensor, count: int) -> Tensor:
    """Compute logsumexp of `logs` within each of `count` groups, given each one's group index."""
    top = logs.new_full((count,), -1e300).scatter_reduce(0, group, logs.detach(), "amax")
    return top + torch.zeros_like(top).index_add(0, group, (logs - top[group]).exp()).log()


class Integral:
    """The integrals of exp(log_f(row, u)) over u, one for each row of `keys`.

    Nothing here is differentiable. For gradients, evaluate log_f on the nodes that `rule` returns.

    Args:
        log_f: Takes row indices (N,) and points (N, d). It returns NaN outside its domain, and the
            boxes are then refined towards the domain's edge.
        keys: Adjacent rows with equal keys have the same integrand, and are refined only once.
        hints: For each row, a point (rows, d) far from the centre where there may be mass too.
        tolerance: The relative error to aim for.
    """

    def __init__(
        self,
        log_f: Callable[[Tensor, Tensor], Tensor],
        keys: Tensor,
        hints: Tensor,
        axes: Axes,
        tolerance: float,
    ) -> None:
        new = (keys != keys.roll(1, 0)).any(1) | (torch.arange(len(keys)) == 0)
        firsts = new.nonzero()[:, 0]
        self.log_f, self.rows = lambda row, u: log_f(firsts[row], u), len(firsts)
        self.hints, self.axes, self.tolerance = hints[firsts], axes, tolerance
        edges = axes.centre + axes.spread * axes.centre.new_tensor(FIRST_EDGES)[:, None]
        each = [axis.unique() for axis in edges.clamp(axes.low, axes.high).T]
        low, high = (
            torch.cartesian_prod(*(axis[part] for axis in each)).view(-1, len(each))
            for part in (slice(-1), slice(1, None))
        )
        row = torch.arange(self.rows).repeat_interleave(len(low))
        self.boxes = self._integrate(row, low.repeat(self.rows, 1), high.repeat(self.rows, 1))
        far = self.hints.where((self.hints - axes.centre).abs() > axes.reach, math.nan)
        for axis in range(len(each)):
            self._split_at(axis, far[:, axis])
        if not new.all():
            self.sides(strict=False)
            copies = new.cumsum(0).bincount()[1:][self.boxes.row]
            box = torch.repeat_interleave(copies)
            nth = torch.arange(len(box)) - (copies.cumsum(0) - copies)[box]
            row, *rest = (x[box] for x in self.boxes)
            self.boxes = Boxes(firsts[row] + nth, *rest)
        self.log_f, self.rows, self.hints = log_f, len(keys), hints

    def sides(self, cut: Tensor | None = None, strict: bool = True) -> tuple[Tensor, Tensor]:
        """Integrate below and above `cut`, a position (rows,) on the first axis.

        Each side meets the relative tolerance on its own, however small its mass. If there is no
        cut, or it is NaN, all the mass counts as below. `log_density` and `rule` use the latest
        cut. With `strict`, a row that has no mass or misses the tolerance raises an error.

        Returns:
            The log masses and their relative errors, each (2, rows).
        """
        self.cut = torch.full((self.rows,), math.nan, dtype=torch.float64) if cut is None else cut
        self._split_at(0, self.cut)
        for _ in range(MAX_HALVINGS):
            boxes, side, count = self.boxes, self._sides(), 2 * self.rows
            mass, error = (log_sum_by(side, x, count) for x in (boxes.log_mass, boxes.log_error))
            allowed = (self.tolerance + (ROUNDING * mass.abs()).clamp(max=1e-3)).log()
            share = allowed - side.bincount(minlength=count).log()
            empty = mass.view(2, self.rows).isinf().all(0)
            rough = (error - mass > allowed)[side] & (boxes.log_error - mass[side] > share[side])
            rough &= ~self._at_rounding_error()
            # A row that already has many boxes refines only its worst ones.
            worst = log_sum_by(side[rough], boxes.log_error[rough], count)
            worst -= (2 * side[rough].bincount(minlength=count)).log()
            many = boxes.row.bincount() > FEW_BOXES
            rough = (rough & ~(many[boxes.row] & (boxes.log_error < worst[side]))) | empty[
                boxes.row
            ]
            acceptable = ((error - mass)[: self.rows] < math.log(ACCEPTABLE_ERROR)) & (not strict)
            full = boxes.row.bincount() > torch.where(empty | acceptable, FEW_BOXES, MAX_BOXES)
            stuck = (rough & full[boxes.row]).any()
            rough &= ~full[boxes.row]
            if not rough.any() or (stuck and strict):
                break
            middle = self._map_nodes(boxes.low, boxes.high, boxes.low.new_tensor([0.5]))[0][..., 0]
            self._split(rough, boxes.axis, middle.gather(1, boxes.axis[:, None])[:, 0])
        relative = (error - mass).exp().nan_to_num()
        met = not (stuck or rough.any() or (relative > allowed.exp() + ACCEPTABLE_ERROR).any())
        if met or not strict:
            return mass.view(2, self.rows), relative.view(2, self.rows)
        if empty.any():
            raise RevgenError("No u leads to this x_next from a state that has any density.")
        box = boxes.log_error.sub(mass[side]).nan_to_num(-math.inf).argmax()
        raise RevgenError(
            f"Quadrature does not reach the tolerance {self.tolerance:g}: near u="
            f"{boxes.low[box].tolist()} the density is singular, too rough or too heavy-tailed, "
            "or f cannot be inverted. Raise the tolerance, or use learn_reversal."
        )

    def log_density(self) -> Tensor:
        """Return the log of the integral over the other axes, at the latest cut."""
        on_cut = self.boxes.low[:, 0] == self.cut[self.boxes.row]
        return log_sum_by(self.boxes.row[on_cut], self.boxes.log_face[on_cut], self.rows)

    def has_jump(self) -> bool:
        """Whether refinement has converged on a discontinuity in any row, away from the limits."""
        boxes, axes = self.boxes, self.axes
        width = self._width(boxes.low, boxes.high) / axes.spread
        inner = (boxes.low - axes.low).minimum(axes.high - boxes.high) > 1e-3 * axes.spread
        thinnest = width.where(inner, 1).amin(1)
        share = boxes.log_mass - log_sum_by(boxes.row, boxes.log_mass, self.rows)[boxes.row]
        rough = (thinnest < min(1e-3, 1e3 * self.tolerance)) & (
            boxes.log_error - boxes.log_mass > -7
        )
        return bool((rough & (share.exp() > 1e-6 * thinnest)).any())

    def rule(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the nodes that have non-negligible mass: (side * rows + row, u, log weight)."""
        side, parts = self._sides(), []
        negligible = log_sum_by(side, self.boxes.log_mass, 2 * self.rows)[side] - 40
        for chosen in (self.boxes.log_mass > negligible).nonzero()[:, 0].split(self._chunk):
            points, log_f, _, log_weights = self._evaluate(*(x[chosen] for x in self.boxes[:3]))
            log_weight = sum(_broadcast_axes(log_weights)).flatten(1)  # type: ignore[union-attr]
            box, node = (log_f.flatten(1) + log_weight > negligible[chosen, None]).nonzero().T
            parts.append(
                (side[chosen][box], points.flatten(1, -2)[box, node], log_weight[box, node])
            )
        side, point, log_weight = (torch.cat(part) for part in zip(*parts, strict=True))
        return side, point, log_weight

    @property
    def _chunk(self) -> int:
        return CHUNK_NODES // NODES ** len(self.axes.low)

    def _sides(self) -> Tensor:
        """Return each box's index into the flattened (2, rows) results."""
        return self.boxes.row + self.rows * (self.boxes.low[:, 0] >= self.cut[self.boxes.row])

    def _at_rounding_error(self) -> Tensor:
        """Mark the boxes whose error is from rounding, of the nodes or, far from a limit, of f."""
        boxes, axes = self.boxes, self.axes
        u = boxes.low.where(boxes.low.isfinite(), boxes.high)
        size = u.abs() + (u - axes.low).minimum(axes.high - u).minimum(10 * axes.spread)
        blur = NODE_ROUNDING * (size / self._width(boxes.low, boxes.high)).amax(1)
        return (blur > 1) | (boxes.log_error < boxes.log_mass + blur.log())

    def _split_at(self, axis: int, positions: Tensor) -> None:
        """Cut each row's boxes at that row's position on an axis. NaN means no cut."""
        at = positions[self.boxes.row]
        crossed = (self.boxes.low[:, axis] < at) & (at < self.boxes.high[:, axis])
        self._split(crossed, torch.full_like(self.boxes.axis, axis), at)

    def _split(self, chosen: Tensor, axis: Tensor, at: Tensor) -> None:
        if not chosen.any():
            return
        row, low, high = (x[chosen] for x in self.boxes[:3])
        move = 1, axis[chosen, None], at[chosen, None]
        lows, highs = torch.cat([low, low.scatter(*move)]), torch.cat([high.scatter(*move), high])
        new = self._integrate(row.repeat(2), lows, highs)
        self.boxes = Boxes(
            *(torch.cat([a[~chosen], b]) for a, b in zip(self.boxes, new, strict=True))
        )

    def _width(self, low: Tensor, high: Tensor) -> Tensor:
        """Return the width of a finite box, or of the finite half of an infinite one."""
        reach = (low.where(low.isfinite(), high) - self.axes.centre).abs().maximum(self.axes.spread)
        return (high - low).where((high - low).isfinite(), reach)

    def _map_nodes(self, low: Tensor, high: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """Map t in [0, 1] to u along each axis, (boxes, d, len(t)), and also return log du/dt."""
        width, low, high = self._width(low, high)[..., None], low[..., None], high[..., None]
        toward = t.where(high.isinf(), 1 - t)
        stretch = 1 / (1 - toward).clamp(min=1e-3)  # The node at infinity gets no weight below.
        tail = width * toward * stretch
        finite = (high - low).isfinite()
        u = torch.where(
            finite, low.lerp(high, t), torch.where(high.isinf(), low + tail, high - tail)
        )
        return u, width.log() + (2 * stretch.log()).where(toward < 1, -math.inf).where(~finite, 0)

    @torch.no_grad()
    def _evaluate(self, row: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, ...]:
        """Return the grid (boxes, NODES, ..., d), log_f on it, and 1-D nodes and log weights."""
        t, weight, _ = _lobatto()
        u, log_slope = self._map_nodes(low, high, t)
        # A density may vanish or blow up at the very end of its support.
        first, last = self.axes.low, self.axes.high
        margin = ROUNDING * self._width(low, high)
        first, last = (first + margin).nextafter(last), (last - margin).nextafter(first)
        inside = u.clamp(first[..., None], last[..., None])
        points = torch.stack(torch.broadcast_tensors(*_broadcast_axes(inside)), -1)
        log_f = self.log_f(row.repeat_interleave(NODES ** u.shape[1]), points.flatten(0, -2))
        return points, log_f.view(points.shape[:-1]), u, log_slope + weight.log()

    def _integrate(self, row: Tensor, low: Tensor, high: Tensor) -> Boxes:
        chunks = zip(*(x.split(self._chunk) for x in (row, low, high)), strict=True)
        found = zip(*(self._integrate_chunk(*chunk) for chunk in chunks), strict=True)
        return Boxes(row, low, high, *(torch.cat(part) for part in found))

    def _integrate_chunk(self, row: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, ...]:
        """Compute the last four fields of `Boxes` for these boxes."""
        _, log_f, u, log_weights = self._evaluate(row, low, high)
        unknown = ~(log_f.flatten(1) < math.inf).all(1, keepdim=True)
        log_f = log_f.nan_to_num(-math.inf, -math.inf, -math.inf)
        terms = sum(_broadcast_axes(log_weights), log_f)
        unit = terms.flatten(1).amax(1, keepdim=True).clamp(min=-1e300)
        scaled = (terms.flatten(1) - unit).clamp_(min=-200).exp_().view_as(terms)
        marginals = torch.stack([x.sum(2) for x in _along_each_axis(scaled)], 1)
        profiles = torch.stack([x.amax(2) for x in _along_each_axis(log_f)], 1)
        top, width = profiles[:, 0].amax(1, keepdim=True), self._width(low, high)

        log_volume = width.log().sum(1, keepdim=True)
        hidden = self._hidden_mass(row, u, profiles) + log_volume
        errors = (unit + _rule_error(marginals).log()).maximum(hidden).where(top > -math.inf, top)
        at_edge = top + log_volume + F.normalize(width / self.axes.spread, 1).log()
        log_error, axis = errors.maximum(at_edge.where(unknown, -math.inf)).max(1)
        log_mass = (unit[:, 0] + marginals[:, 0].sum(1).log()).where(
            top[:, 0] > -math.inf, -math.inf
        )
        face = terms[:, 0].unsqueeze(-1).flatten(1).logsumexp(1) - log_weights[:, 0, 0]
        return log_mass, log_error, axis, face

    def _hidden_mass(self, row: Tensor, u: Tensor, profiles: Tensor) -> Tensor:
        """Bound how high log f may peak between the nodes, apportioned among the axes.

        `profiles` is the maximum of log f over the other axes. Within `reach`, a mode as narrow as
        the narrowest known one is assumed possible. Beyond it, a mode is assumed only if the values
        suggest one, and it is not much narrower than that.
        """
        low, high, centre, spread, reach, curvature = (x[:, None] for x in self.axes)
        gain = F.pad(u.diff(), (1, 1)).unfold(2, 2, 1).amax(3) ** 2 / 8
        distance = (u - centre).abs().minimum((u - self.hints[row, :, None]).abs())
        known = (profiles + (distance < reach) * curvature * gain).amax(2)
        hinted = _parabola_peak(u, profiles.masked_fill((u <= low) | (u >= high), math.nan))
        hinted = hinted.minimum((profiles + 16 * (curvature + spread**-2) * gain).amax(2))
        top = profiles.amax(2)
        rise = (known.maximum(hinted) - top).nan_to_num(0)
        total = rise.sum(1, keepdim=True)
        return (top + len(low) * total + (rise / total).log()).where(total > 1, -math.inf)


def _broadcast_axes(along: Tensor) -> list[Tensor]:
    """Reshape values along each axis, (boxes, d, NODES), to broadcast over a box's grid."""
    d = along.shape[1]
    return [along[:, i].view(-1, *(NODES if j == i else 1 for j in range(d))) for i in range(d)]


def _along_each_axis(grid: Tensor) -> Iterator[Tensor]:
    return (grid.movedim(i, 1).unsqueeze(-1).flatten(2) for i in range(1, grid.ndim))


def _parabola_peak(u: Tensor, log_f: Tensor) -> Tensor:
    """Fit parabolas to each three adjacent nodes, and return the highest peak between its nodes."""
    gap = u.diff()
    slope = log_f.diff() / gap
    bend = (slope[..., :-1] - slope[..., 1:]) / (gap[..., :-1] + gap[..., 1:]) * 2
    middle = slope[..., :-1] - bend * gap[..., :-1] / 2
    shift = middle / bend
    between = (bend > 0) & (shift > -gap[..., :-1]) & (shift < gap[..., 1:])
    return (log_f[..., 1:-1] + middle * shift / 2).where(between, -math.inf).amax(-1)


def _rule_error(terms: Tensor) -> Tensor:
    """Estimate a rule's error by the size of the integrand's last Legendre coefficients.

    This is conservative, since the rule is exact for 15 more degrees. Extrapolating the decay of
    the coefficients would be unsafe, because a faint kink or a nearby pole can dominate later ones.
    """
    return (terms @ _lobatto()[2][:, -3:]).abs().sum(-1)


@functools.cache
def _lobatto() -> tuple[Tensor, Tensor, Tensor]:
    """Return nodes and weights on [0, 1], and the map from weighted values to Legendre terms."""
    top = legendre.Legendre.basis(NODES - 1)
    inner = top.deriv().roots().real
    inner = inner - top.deriv()(inner) / top.deriv(2)(inner)
    x = np.concatenate([[-1], inner, [1]])
    weight = 1 / (NODES * (NODES - 1) * top(x) ** 2)
    to_coefficients = legendre.legvander(x, NODES - 1) * np.sqrt(2 * np.arange(NODES) + 1)
    return torch.tensor((x + 1) / 2), torch.tensor(weight), torch.tensor(to_coefficients)
