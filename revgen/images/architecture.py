"""The size of a network: its defaults and its limits."""

from collections.abc import Sequence

from revgen.errors import check_choice, check_layers
from revgen.images.loss import OBJECTIVES

COMPONENTS = 2
WIDTHS = (48, 80, 96)
WIDTHS_MINUTES = {"cpu": 10, "cuda": 1 / 3}
"""The training time that WIDTHS suit. The GPU's is an estimate."""
SCALES = (2 / 3, 8 / 3)


def widths_for(minutes: float | None, device_type: str) -> list[int]:
    """Widths that grow as the fourth root of the training time, if that is known.

    More time then goes in equal parts to more weights and to more updates.
    """
    scale = 1 if minutes is None else (minutes / WIDTHS_MINUTES[device_type]) ** 0.25
    return [8 * round(min(max(scale, SCALES[0]), SCALES[1]) * width / 8) for width in WIDTHS]


def check_architecture(
    widths: Sequence[int], components: int, autoregressive: bool = True, objective: str = "samples"
) -> None:
    """Refuse a network that cannot be built."""
    check_choice("autoregressive", autoregressive, (True, False))
    check_choice("objective", objective, OBJECTIVES)
    check_layers(widths, components)
