"""The ladder's named sizes, and the choice of a network and an image size for a time budget."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from revgen.errors import check_choice, check_integer, check_layers


@dataclasses.dataclass(frozen=True)
class Layers:
    """A ladder's widths and depths. Lists go by Haar level, finest first, and the last repeats.

    Attributes:
        widths: The number of feature channels.
        encoder: The number of blocks in the encoder.
        decoder: The number of blocks in the decoder, for each band.
        tail: The number of blocks after the last band, which compute the final mean.
        attention: The encoder has self-attention on grids of up to this many positions.
        decoder_attention: The same for the decoder, before each level's first band.
        embedding: The width of the embedding of the noise levels and the class.
    """

    widths: Sequence[int]
    encoder: Sequence[int] = (1,)
    decoder: Sequence[int] = (1,)
    tail: int = 1
    attention: int = 64
    decoder_attention: int = 64
    embedding: int = 64

    def __post_init__(self) -> None:
        check_layers(self.widths, 1)
        check_integer("embedding", self.embedding, 1, 2048)
        for depth in (*self.encoder, *self.decoder, self.tail):
            check_integer("depth", depth, 0, 64)

    def describe(self) -> dict[str, Any]:
        """The fields as plain values for model.json, with lists in place of tuples."""
        fields = dataclasses.asdict(self).items()
        return {key: [*map(int, x)] if isinstance(x, list | tuple) else x for key, x in fields}


SIZES = {
    "tiny": Layers((32, 64, 64), (1, 2, 2, 1), attention=16, decoder_attention=0),
    "small": Layers((64, 96, 128), (1, 2, 2, 1), decoder_attention=0),
    "base": Layers((128, 192, 224), (2, 2, 2, 1), embedding=128),
    "medium": Layers((192, 256, 288), (3, 3, 3, 2), (1, 2, 2, 1), tail=2, embedding=192),
    "large": Layers((256, 384, 384), (4, 4, 4, 2), (2,), tail=2, embedding=256),
}
"""The sizes for images of up to 32 pixels. `layers_of` adds finer levels for larger images."""

DEMANDS = {"small": (60, 2e6), "base": (1e3, 1e8), "medium": (3e4, 4e8), "large": (2e5, 2e9)}
"""The least that each size needs: CPU minutes at 32 pixels, and values in the training set."""
GPU_SPEED = 100
"""The CPU minutes that one GPU minute counts as. This and DEMANDS are estimates."""
SIDES, LARGEST_SIDE = {32: 0, 64: 240, 128: 6000}, 512
"""The CPU minutes from which each side becomes the default image size. These too are estimates."""
IMAGES_A_MINUTE = 20_000
"""A CPU's training throughput at the tiny size, which converts a limit on updates to minutes."""


def at_level(values: Sequence[int], level: int) -> int:
    """The entry for a Haar level in one of the lists of `Layers`."""
    return values[min(level, len(values) - 1)]


def layers_of(size: str, shape: Sequence[int], widths: Sequence[int] | None = None) -> Layers:
    """The layers of a named size for images (C, H, W), with other widths if they are given.

    Each doubling of the side beyond 32 adds a level. It is shallow and narrower than the next,
    since it has four times as many positions.
    """
    check_choice("model.size", size, SIZES)
    layers, added = SIZES[size], max(0, round(math.log2(math.prod(shape[1:]) / 32**2) / 2))
    finer = [max(32, 16 * round(layers.widths[0] * 0.7**i / 16)) for i in range(added, 0, -1)]
    # Images with many channels need at least this width.
    least = 16 * math.ceil(shape[0] / 6)
    return dataclasses.replace(
        layers,
        widths=widths or [max(least, width) for width in (*finer, *layers.widths)],
        encoder=(*added * [1], *layers.encoder),
        decoder=(*added * [1], *layers.decoder),
    )


def guide_layers(widths: Sequence[int]) -> Layers:
    """The layers of the guide, a far smaller ladder than the main one, which has these widths."""
    widths = [min(width, max(16, 8 * round(3 * width / 64))) for width in widths]
    return Layers(widths, decoder=(0,), tail=0, attention=0, decoder_attention=0, embedding=32)


def area_for(device_type: str, minutes: float, factor: int = 1) -> int:
    """The default limit on the pixels of an image. `factor` is that of the autoencoder, if any."""
    work = minutes * (GPU_SPEED if device_type == "cuda" else 1)
    side = max(side for side, least in SIDES.items() if work >= least)
    return min(factor * side, max(side, LARGEST_SIDE)) ** 2


def size_for(data: Sequence[int], device_type: str, minutes: float, images: float) -> str:
    """The name of the largest size that a run can train well.

    Args:
        data: The shape (N, C, H, W) of the training set.
        minutes: The time limit, summed over all devices, or infinity.
        images: How many images it will see under a limit on updates or epochs, or infinity.
    """
    speed = (GPU_SPEED if device_type == "cuda" else 1) * 32**2 / max(32**2, math.prod(data[2:]))
    work = min(minutes * speed, images / IMAGES_A_MINUTE)
    able = [size for size, (a, b) in DEMANDS.items() if work >= a and math.prod(data) >= b]
    return able[-1] if able else "tiny"
