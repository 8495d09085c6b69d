"""Enlarge pictures of any size, with new detail. Downsampling a result gives back its input.

One draw invents plausible detail. With n=8, mean/ holds a smoother and more accurate picture.

Usage: revgen upscale model=RUN images=PATH [key=value ...]

Examples:
  revgen upscale model=runs/photos images=small.png factor=4
"""

import dataclasses
from typing import Any, Literal

from revgen.cli import draws
from revgen.schema import setting


@dataclasses.dataclass
class Settings(draws.DrawSettings):
    factor: Literal[2, 4, 8] | None = setting(
        None, "How many times to enlarge. By default the factor that gives the model's size."
    )


def run(settings: Settings) -> None:
    """Write the draws for each image."""
    folder, model = settings.folder(), settings.load_model()

    from revgen.data.full_size import each_image
    from revgen.evaluation.display import visible
    from revgen.restoration import upscale

    def show(image: Any) -> Any:
        return visible(image[None], model.values)

    inputs = ((name, image) for name, image, _ in each_image(settings.images, model))
    draws.write(settings, folder, model, inputs, upscale, show, factor=settings.factor)
