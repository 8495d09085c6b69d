"""The ladder: a U-Net on Haar coefficients, whose decoder predicts one band after another."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from revgen.errors import RevgenError, check_integer
from revgen.networks import blocks, haar, heads
from revgen.networks.blocks import Context, Stack, zeroed
from revgen.networks.interface import Inputs, NetworkSpec, Pass
from revgen.networks.level import Level
from revgen.networks.sizes import Layers, layers_of


class Ladder(nn.Module):
    """revgen's built-in network, a U-Net with an autoregressive decoder.

    The encoder reads the noisy image once. The decoder then goes from the coarsest Haar level to
    the finest, and reads each band's sampled values before it predicts the next band.

    Args:
        spec: The image shape, classes and conditions to build it for.
        size: A name from "tiny" to "large", or a `Layers`.
        encoder: A module of your own, which replaces the encoder's blocks on the finest level. It
            is called with the noisy images (N, C, H, W) scaled to about unit variance, their noise
            levels (N,), and the embedding (N, E) of the noise levels and the class. E is 64 for
            "tiny" and "small", and then 128, 192 and 256. It returns (N, features, H, W).
        features: The number of channels that `encoder` returns.

    Attributes:
        dropout_size: The total number of hidden channels in its blocks.
    """

    def __init__(
        self,
        spec: NetworkSpec,
        size: str | Layers = "tiny",
        encoder: nn.Module | None = None,
        features: int = 0,
    ) -> None:
        super().__init__()
        layers = size if isinstance(size, Layers) else layers_of(size, spec.shape)
        channels, width = spec.shape[0], layers.embedding
        self.spec, self.encoder, self.features = spec, encoder, 0 if encoder is None else features
        if encoder is not None:
            check_integer("features", features, 1)
            layers = dataclasses.replace(layers, encoder=(0, 1))
        self.to_image = nn.Parameter(torch.randn(4 * blocks.FREQUENCIES))
        self.noise = nn.Linear(4 * blocks.FREQUENCIES, width)
        self.labels = blocks.ClassEmbedding(spec.classes, width)
        self.embedding = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        # Each level reads two features of each of its four bands. The finest also reads features of
        # the four pixels in each cell: their saturation, and the outputs of a user's encoder.
        of_pixels = 4 * (2 * channels + self.features)
        self.levels: Any = nn.ModuleList(
            Level(spec, layers, number, 8 * channels + (0 if number else of_pixels))
            for number in range(len(haar.sizes(*spec.shape[1:])))
        )
        grid = haar.grid_of(spec.shape[1:])
        self.tail = Stack(layers.tail, layers.widths[0], width, grid, False)
        self.tail_head = zeroed(nn.Linear(layers.widths[0], 4 * channels))
        self.dropout_size = 0
        for stack in (module for module in self.modules() if isinstance(module, Stack)):
            stack.first_channel = self.dropout_size
            self.dropout_size += len(stack.blocks) * stack.width

    def forward(self, inputs: Inputs) -> Pass:
        context, std = self.context(inputs), inputs.basis.std
        skips = self.run_encoder(inputs, context)
        h, low = skips[-1], inputs.x.new_zeros(2, *inputs.pyramid[-1].shape[1:])
        h, estimates = yield from self.levels[-1].run_decoder(inputs, context, h, low)
        for i in reversed(range(len(skips) - 1)):
            low = haar.merge(estimates, self.levels[i].grid)
            h = self.levels[i].decoder_input(skips[i], h, low, std[i, 0])
            h, estimates = yield from self.levels[i].run_decoder(inputs, context, h, low)

        def final_mean(rows: slice) -> Tensor:
            noise = inputs.s if self.spec.autoregressive else inputs.t
            spread = std[0]
            if inputs.hints is not None:
                spread = spread * inputs.hints[0].relative_std[1:, rows].amax(0)
            error = heads.wiener_error(spread, noise if len(noise) == 1 else noise[rows])
            estimate = torch.stack([band[0, rows] for band in estimates])
            return inputs.basis.image(estimate + error * self.correction(h[rows], context.of(rows)))

        return final_mean

    def context(self, inputs: Inputs) -> Context:
        """Embed the noise levels and the class, and pass on the dropout mask."""
        waves = blocks.noise_features(inputs.t, inputs.tau, self.to_image)
        embedding = self.embedding(self.noise(waves) + self.labels(inputs.condition.label))
        return Context(embedding, None if inputs.dropout is None else inputs.dropout[:, None, None])

    def run_encoder(self, inputs: Inputs, context: Context) -> list[Tensor]:
        """Run the U-Net's encoder, and return the skip connection of each level, finest first."""
        if "log_snr" not in inputs.shared:
            inputs.shared.update(_prepared(inputs))
        finest, *coarser = inputs.shared["features"]
        if self.encoder is not None:
            finest = torch.cat([finest, self._custom_features(self.encoder, inputs, context)], -1)
        skips: list[Tensor] = []
        hints = inputs.hints or len(self.levels) * [None]
        for level, features, hint in zip(self.levels, [finest, *coarser], hints, strict=True):
            skips.append(level.run_encoder(features, hint, skips[-1] if skips else None, context))
        return skips

    def correction(self, h: Tensor, context: Context) -> Tensor:
        """The learned correction to the final mean's finest level, (4, N, C, rows, columns)."""
        out = heads.planes(self.tail_head, self.tail(h, context))
        return out.unflatten(0, (4, -1)).transpose(1, 2)

    def _custom_features(self, encoder: nn.Module, inputs: Inputs, context: Context) -> Tensor:
        x, t, basis = inputs.x, inputs.t, inputs.basis
        scaled = (x - basis.centre) * (basis.spread**2 + t**2).rsqrt()
        embedding = context.embedding.flatten(1).expand(len(x), -1)
        features = encoder(scaled, t.flatten().expand(len(x)), embedding)
        if features.shape != (len(x), self.features, *x.shape[2:]):
            raise RevgenError(
                f"The encoder returned the shape {tuple(features.shape)} for images of "
                f"{tuple(x.shape)}. It must keep their size, and have features={self.features} "
                "channels."
            )
        return blocks.fold(features.to(x.dtype).permute(0, 2, 3, 1))


def _prepared(inputs: Inputs) -> dict[str, Any]:
    """The input features and log SNRs. They need no weights, so the guide shares them."""
    std, t, features = inputs.basis.std, inputs.t, []
    for noisy, scale in zip(inputs.pyramid, (std**2 + t**2).rsqrt(), strict=True):
        both = torch.cat([heads.bounded(noisy * scale), heads.log_magnitude(noisy, t)])
        features.append(both.permute(1, 3, 4, 0, 2).flatten(3))
    saturation = blocks.fold(heads.saturation(inputs.x, t).permute(0, 2, 3, 1))
    features[0] = torch.cat([features[0], saturation], -1)
    return {"features": features, "log_snr": 2 * (std / t).log()}
