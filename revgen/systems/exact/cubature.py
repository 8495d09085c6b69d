"""Adaptive integration of many positive functions at once, in log space, over up to three axes.

Each function (a row) has its own boxes, each with a Gauss-Lobatto rule along every axis. The rule
has nodes on a box's faces, so no jump or kink can hide there. A box that reaches infinity maps
its nodes by t / (1 - t), and halving it doubles the reach of its finite half. Boxes are halved
until the estimated errors of a row add up to less than the tolerance, or are those of rounding u.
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
"""The limit for a row that shows no mass, or whose estimate is fair and need not be strict."""
MAX_HALVINGS = 120
CHUNK_NODES = 2**16
ROUNDING = 1e-14
"""The relative error of log f, which limits the accuracy of very small masses."""
BLUR = 4e-15
"""A box cannot be integrated better than BLUR |u| / width, because its nodes are rounded."""
FAIR = 1e-4
"""The relative error that such rounding may leave in a result."""
FIRST_EDGES = (-math.inf, -4.0, 0.0, 4.0, math.inf)
"""The first boxes along each axis, in spreads from the centre."""


class Axes(NamedTuple):
    """What is known of the integrands along each axis, each of shape (d,).

    Attributes:
        low, high: The limits of integration, which may be infinite.
        centre, spread: Where the mass usually is.
        reach: How far from the centre, or from a row's hint, there may be a narrow mode.
        curvature: The most that -log f usually bends, which is 1 / width^2 of its narrowest mode.
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    spread: Tensor
    reach: Tensor
    curvature: Tensor


class Boxes(NamedTuple):
    """Boxes of all rows. `axis` errs most, and `log_face` integrates over the first lower face."""

    row: Tensor
    low: Tensor
    high: Tensor
    log_mass: Tensor
    log_error: Tensor
    axis: Tensor
    log_face: Tensor


def log_sum_by(group: Tensor, logs: Tensor, count: int) -> Tensor:
    """logsumexp within each of `count` groups."""
    top = logs.new_full((count,), -1e300).scatter_reduce(0, group, logs.detach(), "amax")
    return top + torch.zeros_like(top).index_add(0, group, (logs - top[group]).exp()).log()


class Integral:
    """The integrals of exp(log_f(row, u)) over u, for each row of `keys`.

    log_f takes rows (N,) and points (N, d). It gives NaN beyond its domain, whose edge is then
    closed in on. Nothing here is differentiable: evaluate log_f on `rule` for that.
    Neighbouring rows with equal keys have one integrand, so its boxes are found once. `hints`
    (rows, d) are where each row may have mass that is far from the centre.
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
        self.boxes = self._measure(row, low.repeat(self.rows, 1), high.repeat(self.rows, 1))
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
        """Log masses (2, rows) below and above a cut of the first axis, and their relative errors.

        Each side meets the tolerance by itself, however small it is. Without a cut, or where it
        is NaN, all the mass is below. `log_density` and `rule` refer to the latest cut. If
        `strict`, a row that has no mass or misses the tolerance is refused.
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
            rough &= ~self._blurred()
            # A row with many boxes spends the rest on its worst ones.
            worst = log_sum_by(side[rough], boxes.log_error[rough], count)
            worst -= (2 * side[rough].bincount(minlength=count)).log()
            many = boxes.row.bincount() > FEW_BOXES
            rough = (rough & ~(many[boxes.row] & (boxes.log_error < worst[side]))) | empty[
                boxes.row
            ]
            fair = ((error - mass)[: self.rows] < math.log(FAIR)) & (not strict)
            full = boxes.row.bincount() > torch.where(empty | fair, FEW_BOXES, MAX_BOXES)
            stuck = (rough & full[boxes.row]).any()
            rough &= ~full[boxes.row]
            if not rough.any() or (stuck and strict):
                break
            middle = self._place(boxes.low, boxes.high, boxes.low.new_tensor([0.5]))[0][..., 0]
            self._split(rough, boxes.axis, middle.gather(1, boxes.axis[:, None])[:, 0])
        relative = (error - mass).exp().nan_to_num()
        met = not (stuck or rough.any() or (relative > allowed.exp() + FAIR).any())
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
        """The integral over the other axes, at the last cut."""
        on_cut = self.boxes.low[:, 0] == self.cut[self.boxes.row]
        return log_sum_by(self.boxes.row[on_cut], self.boxes.log_face[on_cut], self.rows)

    def has_jump(self) -> bool:
        """Whether halving has closed in on a jump in any row, away from the limits."""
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
        """The nodes that matter, as (side * rows + row, point, log weight)."""
        side, parts = self._sides(), []
        negligible = log_sum_by(side, self.boxes.log_mass, 2 * self.rows)[side] - 40
        for chosen in (self.boxes.log_mass > negligible).nonzero()[:, 0].split(self._chunk):
            points, log_f, _, log_weights = self._evaluate(*(x[chosen] for x in self.boxes[:3]))
            log_weight = sum(_spread_out(log_weights)).flatten(1)  # type: ignore[union-attr]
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
        return self.boxes.row + self.rows * (self.boxes.low[:, 0] >= self.cut[self.boxes.row])

    def _blurred(self) -> Tensor:
        """The boxes whose error is down to rounding. f rounds too, except close to a limit."""
        boxes, axes = self.boxes, self.axes
        u = boxes.low.where(boxes.low.isfinite(), boxes.high)
        size = u.abs() + (u - axes.low).minimum(axes.high - u).minimum(10 * axes.spread)
        blur = BLUR * (size / self._width(boxes.low, boxes.high)).amax(1)
        return (blur > 1) | (boxes.log_error < boxes.log_mass + blur.log())

    def _split_at(self, axis: int, places: Tensor) -> None:
        """Cut each row's boxes at its place on an axis, unless that is NaN."""
        at = places[self.boxes.row]
        crossed = (self.boxes.low[:, axis] < at) & (at < self.boxes.high[:, axis])
        self._split(crossed, torch.full_like(self.boxes.axis, axis), at)

    def _split(self, chosen: Tensor, axis: Tensor, at: Tensor) -> None:
        if not chosen.any():
            return
        row, low, high = (x[chosen] for x in self.boxes[:3])
        move = 1, axis[chosen, None], at[chosen, None]
        lows, highs = torch.cat([low, low.scatter(*move)]), torch.cat([high.scatter(*move), high])
        new = self._measure(row.repeat(2), lows, highs)
        self.boxes = Boxes(
            *(torch.cat([a[~chosen], b]) for a, b in zip(self.boxes, new, strict=True))
        )

    def _width(self, low: Tensor, high: Tensor) -> Tensor:
        """Of a finite box, or of the finite half of an infinite one."""
        reach = (low.where(low.isfinite(), high) - self.axes.centre).abs().maximum(self.axes.spread)
        return (high - low).where((high - low).isfinite(), reach)

    def _place(self, low: Tensor, high: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """The points u(t) along each axis (boxes, d, len(t)), and log du/dt."""
        width, low, high = self._width(low, high)[..., None], low[..., None], high[..., None]
        toward = t.where(high.isinf(), 1 - t)
        stretch = 1 / (1 - toward).clamp(min=1e-3)  # The node at infinity is moved, and unweighted.
        tail = width * toward * stretch
        finite = (high - low).isfinite()
        u = torch.where(
            finite, low.lerp(high, t), torch.where(high.isinf(), low + tail, high - tail)
        )
        return u, width.log() + (2 * stretch.log()).where(toward < 1, -math.inf).where(~finite, 0)

    @torch.no_grad()
    def _evaluate(self, row: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, ...]:
        """Points (boxes, NODES, ..., d), log_f on them, and each axis's nodes and log weights."""
        t, weight, _ = _lobatto()
        u, log_slope = self._place(low, high, t)
        # A density may vanish or blow up at the very end of its support.
        first, last = self.axes.low, self.axes.high
        margin = ROUNDING * self._width(low, high)
        first, last = (first + margin).nextafter(last), (last - margin).nextafter(first)
        inside = u.clamp(first[..., None], last[..., None])
        points = torch.stack(torch.broadcast_tensors(*_spread_out(inside)), -1)
        log_f = self.log_f(row.repeat_interleave(NODES ** u.shape[1]), points.flatten(0, -2))
        return points, log_f.view(points.shape[:-1]), u, log_slope + weight.log()

    def _measure(self, row: Tensor, low: Tensor, high: Tensor) -> Boxes:
        chunks = zip(*(x.split(self._chunk) for x in (row, low, high)), strict=True)
        found = zip(*(self._measure_chunk(*chunk) for chunk in chunks), strict=True)
        return Boxes(row, low, high, *(torch.cat(part) for part in found))

    def _measure_chunk(self, row: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, ...]:
        _, log_f, u, log_weights = self._evaluate(row, low, high)
        unknown = ~(log_f.flatten(1) < math.inf).all(1, keepdim=True)
        log_f = log_f.nan_to_num(-math.inf, -math.inf, -math.inf)
        terms = sum(_spread_out(log_weights), log_f)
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
        """How high log f may rise unseen between the nodes, with each axis's share in that.

        `profiles` holds its maximum over the other axes. Within reach there may be a mode as narrow
        as any known. Beyond, there may be one that the values hint at, if it is not far narrower.
        """
        low, high, centre, spread, reach, curvature = (x[:, None] for x in self.axes)
        gain = F.pad(u.diff(), (1, 1)).unfold(2, 2, 1).amax(3) ** 2 / 8
        distance = (u - centre).abs().minimum((u - self.hints[row, :, None]).abs())
        known = (profiles + (distance < reach) * curvature * gain).amax(2)
        hinted = _vertex(u, profiles.masked_fill((u <= low) | (u >= high), math.nan))
        hinted = hinted.minimum((profiles + 16 * (curvature + spread**-2) * gain).amax(2))
        top = profiles.amax(2)
        rise = (known.maximum(hinted) - top).nan_to_num(0)
        total = rise.sum(1, keepdim=True)
        return (top + len(low) * total + (rise / total).log()).where(total > 1, -math.inf)


def _spread_out(along: Tensor) -> list[Tensor]:
    """Values along each axis (boxes, d, NODES), shaped to broadcast over a box's grid."""
    d = along.shape[1]
    return [along[:, i].view(-1, *(NODES if j == i else 1 for j in range(d))) for i in range(d)]


def _along_each_axis(grid: Tensor) -> Iterator[Tensor]:
    return (grid.movedim(i, 1).unsqueeze(-1).flatten(2) for i in range(1, grid.ndim))


def _vertex(u: Tensor, log_f: Tensor) -> Tensor:
    """The highest peak of the parabolas through three nodes in a row, between those nodes."""
    gap = u.diff()
    slope = log_f.diff() / gap
    bend = (slope[..., :-1] - slope[..., 1:]) / (gap[..., :-1] + gap[..., 1:]) * 2
    middle = slope[..., :-1] - bend * gap[..., :-1] / 2
    shift = middle / bend
    between = (bend > 0) & (shift > -gap[..., :-1]) & (shift < gap[..., 1:])
    return (log_f[..., 1:-1] + middle * shift / 2).where(between, -math.inf).amax(-1)


def _rule_error(terms: Tensor) -> Tensor:
    """The size of the last Legendre coefficients.

    The rule is exact for 15 more degrees, but extrapolating their decay is unsafe: a faint kink
    or a nearby pole can take over from there.
    """
    return (terms @ _lobatto()[2][:, -3:]).abs().sum(-1)


@functools.cache
def _lobatto() -> tuple[Tensor, Tensor, Tensor]:
    """Nodes and weights on [0, 1], and the map from weighted values to Legendre coefficients."""
    top = legendre.Legendre.basis(NODES - 1)
    inner = top.deriv().roots().real
    inner = inner - top.deriv()(inner) / top.deriv(2)(inner)
    x = np.concatenate([[-1], inner, [1]])
    weight = 1 / (NODES * (NODES - 1) * top(x) ** 2)
    to_coefficients = legendre.legvander(x, NODES - 1) * np.sqrt(2 * np.arange(NODES) + 1)
    return torch.tensor((x + 1) / 2), torch.tensor(weight), torch.tensor(to_coefficients)
