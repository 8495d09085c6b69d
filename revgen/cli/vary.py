"""Draw variations of images, which keep their coarse structure and get new detail.

Usage: revgen vary model=RUN images=PATH [key=value ...]

Examples:
  revgen vary model=runs/photos images=cat.jpg strength=0.6
"""

import dataclasses

from revgen.cli import shared
from revgen.schema import setting
from revgen.settings import GuidanceSettings


@dataclasses.dataclass
class Settings(
    shared.ImageSettings, shared.ConditionSettings, GuidanceSettings, shared.LoadSettings
):
    strength: float = setting(0.5, "From 0, which returns the image, to 1, which ignores it.", 0, 1)
    n: int = setting(8, "The number of variations of each image.", 1, 1024)


def run(settings: Settings) -> None:
    """Write `images/`, `samples.json` and `grid.png`, which has a row for each original image."""
    folder, model, n = settings.folder(), settings.load_model(), settings.n

    from revgen.images.editing import vary

    images, files = shared.read_pictures(settings.images, model)
    label, given = settings.labels(model), settings.paired_inputs(model, files)
    if model.given_space and given is not None:
        given = given.repeat(n, 0)
    if isinstance(label, list) and len(label) > 1:
        label = [name for name in label for _ in range(n)]
    options = settings.subset(GuidanceSettings)
    options |= {"strength": settings.strength, "seed": settings.seed}
    varied = vary(model, images.repeat(n, 0), label=label, given=given, **options)
    record = options | {"label": settings.label, "n": n, "files": files}
    shared.write_pictures(folder, model, varied, record, columns=n)
