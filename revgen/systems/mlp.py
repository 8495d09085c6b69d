"""The learned reversal of systems on vectors: one small MLP, shared by all steps and entries.

A path of K steps is stored as a table with K + 1 rows of length 2n. Row k is (x_{k+1}, u_k). The
last row is (0, x_K), for the state that the chain starts from. Noise with m < n entries is padded
with zeros.

A Gaussian is fitted to each row, and the network predicts each entry's mixture relative to that
Gaussian's conditional mean and standard deviation. So a long step, in which x_next almost
determines u, is no harder to learn than a short one.
"""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revgen.core.chain import Chain
from revgen.core.mixture import Mixture
from revgen.core.walk import Groups, Index, Law, walk
from revgen.errors import RevgenError, check_layers
from revgen.networks.blocks import zeroed
from revgen.settings import MlpSettings
from revgen.systems.batching import VectorConditioner
from revgen.systems.forward import VectorSystem
from revgen.systems.laws import median_and_spread
from revgen.systems.redraw import LearnedStep, Redrawn
from revgen.systems.simulation import Paths, as_systems, seeded
from revgen.systems.witness import Witness

WIDTHS = tuple(MlpSettings().widths)
COMPONENTS = MlpSettings.components
OUTLIER = 10
"""Samples more than this many spreads from the median are left out of the Gaussian fit."""


def as_table(paths: Paths) -> Tensor:
    """Stack N paths into a float64 tensor (N, K + 1, 2n), laid out as described above."""
    last = paths.x[-1]
    pairs = zip([*paths.x[1:], torch.zeros_like(last)], [*paths.u, last], strict=True)
    rows = [torch.cat([x, F.pad(u, (0, x.shape[1] - u.shape[1]))], 1) for x, u in pairs]
    return torch.stack(rows, 1).double()


class VectorModel(nn.Module):
    """A learned distribution of u_k given x_{k+1} for each step, and of the last state x_K.

    It does not contain the systems, so it can be saved and loaded without code.

    Args:
        n: The size of the state.
        sizes: The size of each step's noise.
        widths: The widths of the hidden layers.
        components: The number of Gaussians in each mixture.
        witness: The fields of a `Witness`, which identifies the systems. Format 1 has none.
    """

    centre: Tensor
    tril: Tensor

    def __init__(
        self,
        n: int,
        sizes: Sequence[int],
        widths: Sequence[int],
        components: int,
        witness: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        check_layers(widths, components)
        self.n, self.sizes, self.widths, self.components = n, list(sizes), list(widths), components
        self.witness, rows = None if witness is None else Witness(**witness), len(sizes) + 1
        self.register_buffer("centre", torch.zeros(rows, 1, 2 * n, dtype=torch.float64))
        self.register_buffer("tril", torch.zeros(rows, 2 * n, 2 * n, dtype=torch.float64))
        self.layers = nn.ModuleList(nn.Linear(*io) for io in itertools.pairwise([2 * n, *widths]))
        # FiLM parameters: each layer has a gain and a bias for every entry of every table row.
        self.settings = nn.ParameterList(torch.zeros(n, 2, rows, 1, width) for width in widths)
        self.head = zeroed(nn.Linear(widths[-1], 3 * components))
        self.head.bias.data.view(3, -1)[1] = 1.5 - 3 * (torch.arange(components) + 0.5) / components
        self.head.bias.data.view(3, -1)[2] = -0.5

    @classmethod
    def for_paths(
        cls,
        paths: Paths,
        witness: Witness,
        widths: Sequence[int] = WIDTHS,
        components: int = COMPONENTS,
        seed: int = 0,
    ) -> "VectorModel":
        """Create an untrained model, with its Gaussians fitted to these paths."""
        with seeded(seed):
            sizes = [u.shape[1] for u in paths.u]
            model = cls(paths.x[0].shape[1], sizes, widths, components, witness._asdict())
        for k, rows in enumerate(as_table(paths).unbind(1)):
            centre, spread = median_and_spread(rows)
            rows = rows[(((rows - centre).abs() <= OUTLIER * spread) | (spread == 0)).all(1)]
            cov = rows.T.cov()
            ridge = (1e-12 * cov.diag()).where(cov.diag() > 0, 1)
            model.centre[k], model.tril[k] = rows.mean(0), torch.linalg.cholesky(cov + ridge.diag())
        return model

    def groups(self, rows: int | slice, x_next: Tensor, entries: int) -> Groups[Law, None]:
        """Yield each entry's mixture. x_next is (N, n) for one table row, or (rows, N, n)."""
        n, centre, tril = self.n, self.centre[rows], self.tril[rows]
        whitened = torch.linalg.solve_triangular(
            tril[..., :n, :n].mT, x_next - centre[..., :n], upper=True, left=False
        )
        for i in range(n, n + entries):
            mean = centre[..., i] + (whitened @ tril[..., i, :i, None])[..., 0]
            unit = tril[..., i, i, None]
            h = F.pad(2 * (whitened / 2).asinh(), (0, 2 * n - i)).to(self.head.weight)
            for depth, (layer, settings) in enumerate(zip(self.layers, self.settings, strict=True)):
                gain, bias = settings[i - n, :, rows]
                new = F.silu(torch.addcmul(bias, layer(h), 1 + gain))
                h = h + new if depth and new.shape == h.shape else new
            logits, offset, log_scale = self.head(h).movedim(-1, 0).contiguous().chunk(3)
            scale = unit * log_scale.clamp(-12, 8).exp()
            law = Mixture(logits.log_softmax(0).to(unit), mean + unit * offset, scale)
            u = yield (..., i - n), law
            whitened = torch.cat([whitened, ((u - mean) / unit)[..., None]], -1)

    def loss(self, table: Tensor, *_: Any, **__: Any) -> Tensor:
        """Return the mean negative log-likelihood per entry, for paths from `as_table`."""
        x_next, u = table.transpose(0, 1).chunk(2, -1)
        used = torch.arange(self.n) < torch.tensor([*self.sizes, self.n])[:, None]
        terms = []

        def true_values(index: Index, law: Law) -> Tensor:
            terms.append(law.log_prob(u[index]).mean(1))
            return u[index]

        with torch.autocast(table.device.type, enabled=False):  # bfloat16 has too few digits.
            walk(self.groups(slice(None), x_next, self.n), true_values)
        return -torch.stack(terms, 1)[used].mean()

    def chain(self, systems: Sequence[VectorSystem]) -> Chain["MlpConditioner"]:
        """Build the chain of reverse steps, given the systems that the model was trained on."""
        systems = as_systems(systems)
        if (sizes := [system.noise.size for system in systems]) != self.sizes:
            raise RevgenError(
                f"The model reverses steps with noise of the sizes {self.sizes}, not {sizes}. "
                "Give the systems that it was trained on."
            )
        model = copy.deepcopy(self).to("cpu", torch.float64).requires_grad_(False)
        laws = [MlpConditioner(model, k, self.n, m) for k, m in enumerate(sizes)]
        start = MlpConditioner(model, len(systems), 0, self.n)
        if self.witness is None:
            return Chain(map(LearnedStep, systems, laws), start)
        self.witness.check(systems)
        steps = []
        for k, (system, law) in enumerate(zip(systems, laws, strict=True)):
            x, u, x_next = self.witness.step(k)
            steps.append(LearnedStep(system.around(x, u), law, self.witness.ends(k), (x, x_next)))
        return Chain(steps, Redrawn(start, self.witness.ends(-1)))

    def describe(self) -> dict[str, Any]:
        """Return the constructor's arguments and the model's kind, as plain values for JSON."""
        keys = "n", "sizes", "widths", "components"
        witness = {} if self.witness is None else {"witness": self.witness._asdict()}
        return {"kind": "vectors", **{key: getattr(self, key) for key in keys}, **witness}


class MlpConditioner(VectorConditioner):
    """The conditioner for row k of a `VectorModel`'s table: one step, or the chain's start."""

    chunk = 8192

    def __init__(self, model: VectorModel, k: int, n: int, m: int) -> None:
        self.model, self.k, self.n, self.m = model, k, n, m

    def groups(self, x_next: Tensor) -> Groups[Law, None]:
        return self.model.groups(self.k, F.pad(x_next, (0, self.model.n - self.n)), self.m)
