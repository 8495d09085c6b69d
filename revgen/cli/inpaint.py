"""Fill in holes in pictures of any size, or extend them. All other pixels stay as they are.

Usage: revgen inpaint model=RUN images=PATH [key=value ...]

Examples:
  revgen inpaint model=runs/photos images=scratched.jpg mask=scratches.png n=8
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from revgen.cli import draws
from revgen.errors import RevgenError
from revgen.schema import PathText, setting


@dataclasses.dataclass
class Settings(draws.DrawSettings):
    mask: PathText | None = setting(
        None,
        "White where to draw: one file for all images, or a folder with a file of each image's "
        "name. By default the transparent pixels are drawn.",
    )
    extend: int | list[int] = setting(0, "Pixels to add at each edge, or [top,bottom,left,right].")


def run(settings: Settings) -> None:
    """Write the draws for each image."""
    folder, model = settings.folder(), settings.load_model()

    from revgen import restoration
    from revgen.evaluation.display import visible, with_grey_holes

    top, bottom, left, right = edges = restoration.edges_of(settings.extend)

    def inputs() -> Iterator[draws.Input]:
        shares = []
        for name, image, mask in restoration.with_holes(model, settings.images, settings.mask):
            shares.append(mask.mean())
            yield name, image, mask
        if not any([*shares, *edges]):
            raise RevgenError(restoration.NOTHING_TO_DRAW)
        if any(shares):
            without = f" {shares.count(0):,} of the images have none." * (0 in shares)
            print(f"The holes are {np.mean(shares):.1%} of the pixels.{without}")

    def show(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
        margins = (0, 0), (0, 0), (top, bottom), (left, right)
        image, mask = np.pad(image[None], margins), np.pad(mask, margins[2:], constant_values=True)
        return visible(with_grey_holes(image, mask, model.values), model.values)

    draws.write(
        settings, folder, model, inputs(), restoration.inpaint, show, extend=settings.extend
    )
