"""Draw a strip that leads from each image to the next, in the order of their file names.

Usage: revgen interpolate model=RUN images=PATH [key=value ...]

Examples:
  revgen interpolate model=runs/photos images=cat.jpg to=dog.jpg
"""

import dataclasses

from revgen.cli import shared
from revgen.schema import NameText, PathText, setting
from revgen.settings import StepSettings


@dataclasses.dataclass
class Settings(shared.ImageSettings, shared.SeedSettings, StepSettings, shared.LoadSettings):
    to: PathText | None = setting(None, "The last image, or a folder of further images.")
    n: int = setting(8, "The number of frames from one image to the next, both included.", 2)
    label: NameText | None = setting(None, "The class of all the images.")


def run(settings: Settings) -> None:
    """Write `images/`, `strip.png` and `samples.json`."""
    folder, model = settings.folder(), settings.load_model()

    import numpy as np

    from revgen.images.editing import interpolate

    images, files = shared.read_pictures(settings.images, model)
    if settings.to is not None:
        more, names = shared.read_pictures(settings.to, model)
        images, files = np.concatenate([images, more]), files + names
    options = {key: getattr(settings, key) for key in ("n", "seed", "steps", "label")}
    strip = interpolate(model, images, **options)
    shared.write_pictures(folder, model, strip, options | {"files": files}, "strip.png", len(strip))
