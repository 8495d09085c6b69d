"""The widths and depths of a ladder, the named sizes, and which of those suits a run."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from revgen.errors import check_choice, check_integer, check_layers


@dataclasses.dataclass(frozen=True)
class Layers:
    """A ladder's layers. Each list has an entry for each level, finest first, and its last repeats.

    Attributes:
        widths: Of the features.
        encoder: How many blocks the encoder has.
        decoder: How many the decoder has for each band.
        tail: How many come before the mean of the image.
        attention: The encoder has attention on grids of up to so many positions.
        decoder_attention: So has the decoder, before each level's first band.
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
        """The fields, as JSON would give them back."""
        fields = dataclasses.asdict(self).items()
        return {key: [*map(int, x)] if isinstance(x, list | tuple) else x for key, x in fields}


SIZES = {
    "tiny": Layers((32, 64, 64), (1, 2, 2, 1), attention=16, decoder_attention=0),
    "small": Layers((64, 96, 128), (1, 2, 2, 1), decoder_attention=0),
    "base": Layers((128, 192, 224), (2, 2, 2, 1), embedding=128),
    "medium": Layers((192, 256, 288), (3, 3, 3, 2), (1, 2, 2, 1), tail=2, embedding=192),
    "large": Layers((256, 384, 384), (4, 4, 4, 2), (2,), tail=2, embedding=256),
}
"""For images of up to 32 pixels. `layers_of` adds the finer levels of larger ones."""

DEMANDS = {"small": (60, 2e6), "base": (1e3, 1e8), "medium": (3e4, 4e8), "large": (2e5, 2e9)}
"""The least that each size needs: minutes on a CPU at 32 pixels, and pixel values to train on."""
GPU_SPEED = 100
"""How many minutes on a CPU one on a GPU counts as. This and DEMANDS are estimates."""
SIDES, LARGEST_SIDE = {32: 0, 64: 240, 128: 6000}, 512
"""The least that each default side needs, in minutes on a CPU. These too are estimates."""
IMAGES_A_MINUTE = 20_000
"""What a CPU trains the tiny size on, which turns a limit of steps into minutes."""


def at_level(values: Sequence[int], level: int) -> int:
    """A level's entry in a list of `Layers`."""
    return values[min(level, len(values) - 1)]


def layers_of(size: str, shape: Sequence[int], widths: Sequence[int] | None = None) -> Layers:
    """A named size for images (C, H, W), with other widths if they are given.

    Each doubling of the side beyond 32 adds a level that is shallow and narrower, since it has four
    times the positions.
    """
    check_choice("model.size", size, SIZES)
    layers, added = SIZES[size], max(0, round(math.log2(math.prod(shape[1:]) / 32**2) / 2))
    finer = [max(32, 16 * round(layers.widths[0] * 0.7**i / 16)) for i in range(added, 0, -1)]
    least = 16 * math.ceil(shape[0] / 6)  # Many channels need room to pass through.
    return dataclasses.replace(
        layers,
        widths=widths or [max(least, width) for width in (*finer, *layers.widths)],
        encoder=(*added * [1], *layers.encoder),
        decoder=(*added * [1], *layers.decoder),
    )


def guide_layers(widths: Sequence[int]) -> Layers:
    """Those of the guide, a ladder that is far smaller than the one of these widths."""
    widths = [min(width, max(16, 8 * round(3 * width / 64))) for width in widths]
    return Layers(widths, decoder=(0,), tail=0, attention=0, decoder_attention=0, embedding=32)


def area_for(device_type: str, minutes: float, factor: int = 1) -> int:
    """How many pixels a run's images can have, if an autoencoder divides sides by `factor`."""
    work = minutes * (GPU_SPEED if device_type == "cuda" else 1)
    side = max(side for side, least in SIDES.items() if work >= least)
    return min(factor * side, max(side, LARGEST_SIDE)) ** 2


def size_for(data: Sequence[int], device_type: str, minutes: float, images: float) -> str:
    """The largest size that a run can train well.

    Args:
        data: (N, C, H, W) of the training images.
        minutes: The time limit, on all devices together, or infinity.
        images: How many images a limit of steps or epochs lets it see, or infinity.
    """
    speed = (GPU_SPEED if device_type == "cuda" else 1) * 32**2 / max(32**2, math.prod(data[2:]))
    work = min(minutes * speed, images / IMAGES_A_MINUTE)
    able = [size for size, (a, b) in DEMANDS.items() if work >= a and math.prod(data) >= b]
    return able[-1] if able else "tiny"
