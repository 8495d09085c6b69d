"""One resolution of the ladder: its encoder blocks, and a decoder stage ("rung") for each band."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revgen.core import cuda
from revgen.core.walk import Groups
from revgen.networks import blocks, haar, heads, hints
from revgen.networks.blocks import Context, Stack, pointwise, zeroed
from revgen.networks.interface import Hint, Inputs, NetworkSpec, Prediction
from revgen.networks.sizes import Layers, at_level


class Rung(nn.Module):
    """The decoder's layers for one band: blocks, an output head, and an input for sampled values.

    The head emits the outputs that `heads.mixture_head` takes. With colour it has one more, which
    says how far chroma follows the luma just sampled, so that an edge keeps its colour.
    """

    def __init__(self, spec: NetworkSpec, stack: Stack) -> None:
        super().__init__()
        channels, count = spec.shape[0], spec.components
        self.stack, self.channels, self.outputs = stack, channels, 3 + 3 * count
        self.head = zeroed(nn.Linear(stack.width, (self.outputs + (channels > 1)) * channels))
        # Give the components different initial scales, or they would stay identical in training.
        log_scales = self.head.bias.data.view(-1, channels)[self.outputs - count : self.outputs]
        log_scales += torch.linspace(0, -2.5, count)[:, None]
        self.take = nn.Parameter(
            torch.randn(heads.FEEDBACK_FEATURES * channels, stack.width) / (2.5 * channels**0.5)
        )

    def read_out(self, h: Tensor, like: Tensor) -> list[Tensor]:
        """The head's outputs for the mixture and chroma, each (outputs, N, C, rows, columns)."""
        out = heads.planes(self.head, h).unflatten(0, (-1, self.channels)).transpose(1, 2)
        out = out.to(like.dtype, memory_format=torch.contiguous_format).contiguous()
        return out.split([self.outputs, len(out) - self.outputs])

    def observe(self, h: Tensor, feedback: Tensor) -> Tensor:
        """Add a linear map of the band's `feedback`, (3, N, C, rows, columns), to the features."""
        feedback = feedback.transpose(1, 2).to(h.dtype, memory_format=torch.contiguous_format)
        feedback = feedback.contiguous().view(len(self.take), -1)
        return torch.addmm(h.flatten(0, 2), feedback.T, self.take).view_as(h)


class Level(nn.Module):
    """The encoder's and the decoder's layers for one Haar level.

    Args:
        number: The index of the level. Level 0 is the finest.
        in_features: The number of input features at each position of its grid.
    """

    ones: Tensor

    def __init__(self, spec: NetworkSpec, layers: Layers, number: int, in_features: int) -> None:
        super().__init__()
        channels, sizes = spec.shape[0], haar.sizes(*spec.shape[1:])
        self.spec, self.number, self.bands = spec, number, haar.bands(*sizes[number])
        self.grid = grid = haar.grid_of(sizes[number])
        width, positions = at_level(layers.widths, number), grid[0] * grid[1]
        ones = haar.pyramid(torch.ones(1, *spec.shape[1:]))[number][0]
        self.register_buffer("ones", ones.clone(), persistent=False)

        def stack(depths: Any, attention: int) -> Stack:
            shared = width, layers.embedding, grid
            return Stack(at_level(depths, number), *shared, attention=positions <= attention)

        self.position = nn.Parameter(torch.zeros(*grid, width))
        self.read = pointwise(in_features, width, grid)
        if width_of_hints := hints.width(spec):
            self.hint = nn.Parameter(torch.zeros(width, width_of_hints))
        if number > 0:
            self.down = pointwise(4 * at_level(layers.widths, number - 1), width, grid)
        self.encoder = stack(layers.encoder, layers.attention)
        if number < len(sizes) - 1:
            self.up = pointwise(at_level(layers.widths, number + 1), 4 * width, haar.grid_of(grid))
            self.low = blocks.Conv(2 * channels, width)
        self.rungs: Any = nn.ModuleList(
            Rung(spec, stack(layers.decoder, 0 if i else layers.decoder_attention))
            for i in range(len(self.bands))
        )

    def run_encoder(
        self, features: Tensor, hint: Hint | None, finer: Tensor | None, context: Context
    ) -> Tensor:
        """Compute the skip connection, from the input features and the finer level's output."""
        h = self.read(features)
        h = h + self.position.to(h.dtype)
        if hint is not None:
            h = h + F.linear(hint.features, self.hint)
        return self.encoder(h if finer is None else h + self.down(blocks.fold(finer)), context)

    def decoder_input(self, skip: Tensor, coarser: Tensor, low: Tensor, std: Tensor) -> Tensor:
        """Sum the skip connection, the upsampled `coarser` features and an embedding of `low`."""
        both = heads.bounded(torch.cat([low[0] / std, low[1]], 1))
        h = skip + self.low(both.permute(0, 2, 3, 1).contiguous())
        return h + blocks.unfold(self.up(coarser), self.grid)

    def run_decoder(
        self, inputs: Inputs, context: Context, h: Tensor, low: Tensor
    ) -> Groups[Prediction, tuple[Tensor, list[Tensor]]]:
        """Yield the prediction of each band in turn, and read the values that are sent back.

        Args:
            h: The decoder's features, (N, rows, columns, width).
            low: The estimates of x_0 and xi in the low band, (2, N, C, rows, columns).

        Returns:
            The last features, and those estimates for all four bands.
        """
        noisy, std, t = inputs.pyramid[self.number], inputs.basis.std[self.number], inputs.t
        estimates, functions = [low, *3 * [torch.zeros_like(low)]], _head_functions(inputs)
        log_snr, smooth = inputs.shared["log_snr"][self.number], 4 * [low[0]]
        low_residual = low[0]
        # With a hint, the Wiener filter estimates only the hint's error.
        if hint := inputs.hints and inputs.hints[self.number]:
            noisy, log_snr = noisy - hint.estimate, log_snr + 2 * hint.relative_std.log()
            low_residual = low_residual - hint.estimate[0]
        if 0 not in self.bands:  # The coarsest level has no low band yet, and `low` is zero.
            smooth = heads.smooth_bands(low_residual, self.ones)
            if hint:
                details = torch.stack(smooth[1:]) * hint.relative_std[1:]
                smooth[1:] = (details + hint.coupling * low_residual).unbind()
        for rung, (band, place) in zip(self.rungs, self.bands.items(), strict=True):
            h = rung.stack(h, context)
            outputs, follow = rung.read_out(h, noisy)
            head = functions.mixture_head(outputs, noisy[band], smooth[band], log_snr[band], t)
            head = head._replace(total_variance=inputs.stop_gradient(head.total_variance))
            if hint:
                head = head._replace(mean=head.mean + hint.estimate[band])
            y, mean = yield from self._draw(head, follow, place, inputs, functions)
            estimates[band], feedback = functions.feedback(
                y, mean, head.total_variance, inputs.tau, std[band]
            )
            h = rung.observe(h, feedback)
        return h, estimates

    def _draw(
        self, head: heads.Head, follow: Tensor, place: haar.Place, inputs: Inputs, functions: Any
    ) -> Groups[Prediction, tuple[Tensor, Tensor]]:
        """Yield a band's luma and then its chroma. Return its y and mean, padded to the grid."""
        mean = head.mean
        ys: list[Tensor] = []
        for colours in haar.colours(self.spec.shape[0]):
            if ys and self.spec.autoregressive:
                y, luma = ys[0], mean[:, :1]
                if inputs.is_training:  # Chroma's loss must not train luma's mean through y - luma.
                    y = y + (luma - luma.detach())
                others = head.total_variance, inputs.tau, follow[0], head.unit
                mean = functions.follow_luma(y, mean, *others)
            fields = mean, head.log_weight, head.offset, head.variance
            p = Prediction(*(haar.crop(x[..., colours, :, :], place) for x in fields))
            y = yield (..., colours, *place), p
            ys.append(haar.pad(y, self.grid))
        mean = haar.pad(haar.crop(inputs.stop_gradient(mean), place), self.grid)
        return torch.cat(ys, 1) if self.spec.autoregressive else mean, mean


def _head_functions(inputs: Inputs) -> Any:
    """The module `kernels` when sampling on a GPU, and otherwise `heads`, which it mirrors."""
    if torch.is_grad_enabled() or inputs.t.numel() > 1 or not cuda.kernels(inputs.x):
        return heads
    from revgen.networks import kernels

    return kernels
