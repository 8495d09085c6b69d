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
    """revgen's network.

    The encoder reads the noisy image once. The decoder then climbs from the coarsest level to the
    finest, and takes in each band's values before it predicts the next.

    Args:
        spec: What it is built for.
        size: A name from "tiny" to "large", or the `Layers` themselves.
        encoder: A module of your own, in place of the encoder's blocks on the finest level. It is
            called with the noisy images (N, C, H, W) scaled to a spread of about 1, their noise
            levels (N,), and the embedding (N, E) of those levels and the class. E is 64, or for
            the sizes from "base" on 128, 192 and 256. It returns features (N, features, H, W).
        features: How many channels that encoder returns.

    Attributes:
        dropout_size: How many hidden channels its blocks have in all.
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
        # Each level reads two features of each coefficient, and the finest also those of pixels.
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
        skips = self.encode(inputs, context)
        h, low = skips[-1], inputs.x.new_zeros(2, *inputs.pyramid[-1].shape[1:])
        h, known = yield from self.levels[-1].decode(inputs, context, h, low)
        for i in reversed(range(len(skips) - 1)):
            low = haar.merge(known, self.levels[i].grid)
            h = self.levels[i].enter(skips[i], h, low, std[i, 0])
            h, known = yield from self.levels[i].decode(inputs, context, h, low)

        def finish(rows: slice) -> Tensor:
            noise = inputs.s if self.spec.autoregressive else inputs.t
            spread = (
                std[0] if inputs.hints is None else std[0] * inputs.hints[0].share[1:, rows].amax(0)
            )
            error = heads.wiener_error(spread, noise if len(noise) == 1 else noise[rows])
            estimate = torch.stack([band[0, rows] for band in known])
            return inputs.basis.image(estimate + error * self.correction(h[rows], context.of(rows)))

        return finish

    def context(self, inputs: Inputs) -> Context:
        """The embedding of the noise levels and the class, and dropout's factors."""
        waves = blocks.noise_features(inputs.t, inputs.tau, self.to_image)
        embedding = self.embedding(self.noise(waves) + self.labels(inputs.condition.label))
        return Context(embedding, None if inputs.dropout is None else inputs.dropout[:, None, None])

    def encode(self, inputs: Inputs, context: Context) -> list[Tensor]:
        """The skip connection of each level, finest first."""
        if "log_snr" not in inputs.shared:
            inputs.shared.update(_prepared(inputs))
        finest, *coarser = inputs.shared["features"]
        if self.encoder is not None:
            finest = torch.cat([finest, self._own_features(self.encoder, inputs, context)], -1)
        skips: list[Tensor] = []
        hints = inputs.hints or len(self.levels) * [None]
        for level, features, hint in zip(self.levels, [finest, *coarser], hints, strict=True):
            skips.append(level.encode(features, hint, skips[-1] if skips else None, context))
        return skips

    def correction(self, h: Tensor, context: Context) -> Tensor:
        """What the last features add to the finest level's mean, (4, N, C, rows, columns)."""
        out = heads.planes(self.tail_head, self.tail(h, context))
        return out.unflatten(0, (4, -1)).transpose(1, 2)

    def _own_features(self, encoder: nn.Module, inputs: Inputs, context: Context) -> Tensor:
        x, t, basis = inputs.x, inputs.t, inputs.basis
        scaled = (x - basis.centre) * (basis.spread**2 + t**2).rsqrt()
        embedding = context.embedding.flatten(1).expand(len(x), -1)
        own = encoder(scaled, t.flatten().expand(len(x)), embedding)
        if own.shape != (len(x), self.features, *x.shape[2:]):
            raise RevgenError(
                f"The encoder returned the shape {tuple(own.shape)} for images of "
                f"{tuple(x.shape)}. It must keep their size, and have features={self.features} "
                "channels."
            )
        return blocks.fold(own.to(x.dtype).permute(0, 2, 3, 1))


def _prepared(inputs: Inputs) -> dict[str, Any]:
    """What every ladder derives from its inputs before any weight acts on them."""
    std, t, features = inputs.basis.std, inputs.t, []
    for noisy, scale in zip(inputs.pyramid, (std**2 + t**2).rsqrt(), strict=True):
        both = torch.cat([heads.bounded(noisy * scale), heads.loudness(noisy, t)])
        features.append(both.permute(1, 3, 4, 0, 2).flatten(3))
    saturation = blocks.fold(heads.saturation(inputs.x, t).permute(0, 2, 3, 1))
    features[0] = torch.cat([features[0], saturation], -1)
    return {"features": features, "log_snr": 2 * (std / t).log()}
