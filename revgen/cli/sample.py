"""Draw images from a trained model.

Usage: revgen sample model=RUN [key=value ...]

Examples:
  revgen sample model=runs/photos
  revgen sample model=runs/photos n=10000 steps=8 seed=1 out=many
"""

import dataclasses
import itertools
import re
from typing import Annotated, Any

import revgen
from revgen.cli import draws, ranges, shared
from revgen.errors import RevgenError
from revgen.schema import NameText, setting
from revgen.settings import SamplingSettings
from revgen.storage.runs import public_name

DEFAULT_N = 64


@dataclasses.dataclass
class Settings(shared.ConditionSettings, SamplingSettings, shared.BatchSettings):
    n: int | None = setting(
        None, f"The number of images: by default {DEFAULT_N}, or 1 for each given input.", 1, 2**62
    )
    first: int = setting(
        0, "The number of the first image. A seed and a number always give one image.", 0, 2**62
    )
    shard: Annotated[str, "I/N"] | None = setting(
        None, "Draw only part I of N, counting from 0. Shards and ranges may share one out."
    )
    strip: bool = setting(False, "true adds chain.png, the steps from noise to the first images.")
    label: NameText | None = setting(
        None, "A class, or a repeating list such as [cat,dog]. By default drawn as in the data."
    )


def run(settings: Settings) -> None:
    """Write `images/`, `grid.png` and `samples.json`, a batch at a time."""
    if settings.given is not None:
        return _from_inputs(settings, settings.given)
    indices, folder = _indices(settings), ranges.choose_folder(settings.out, settings.PARENT)
    ranges.check_room(folder, indices)
    model, source = settings.load_model(), public_name(str(settings.model.path))

    from tqdm import tqdm

    from revgen.core.threads import in_thread
    from revgen.evaluation.display import grid, grid_capacity, suffix_of, write_image, write_png
    from revgen.images.sampling import Sampling

    sampling = Sampling(**settings.subset(SamplingSettings))
    record = vars(sampling) | sampling.resolved(model)
    record |= {"label": (label := settings.labels(model)), "seed": settings.seed}
    options = record | {"first": indices.start}
    if isinstance(label, list):  # Image i has label i of the repeated list, in any range.
        options["label"] = label[(turn := indices.start % len(label)) :] + label[:turn]
    batches = model.batches(len(indices), batch_size=settings.batch_size, **options)
    values, suffix = model.values, suffix_of(model.shape[0], model.values)
    origin = {"revgen": revgen.__version__, "model": source, "device": str(model.device)}

    def write(numbered: tuple[int, Any]) -> Any:
        first, batch = numbered
        for index, image in enumerate(images := batch.numpy(), first):
            if not (stem := folder / "images" / f"{index:06d}").with_suffix(suffix).exists():
                write_image(stem, image, values)
        return images

    with ranges.adding(folder, indices, record | {"weights": model.digest()}, origin):
        shown: list[Any] = []
        with tqdm(total=len(indices), unit="image", delay=1, mininterval=1) as progress:
            firsts = itertools.count(indices.start, settings.batch_size or model.batch_size)
            for images in in_thread(write, zip(firsts, batches, strict=False)):
                shown += list(images[: grid_capacity(model.shape) - len(shown)])
                progress.update(len(images))
        with ranges.locked(folder):
            if not (folder / "grid.png").exists():
                write_png(folder / "grid.png", grid(shown, None, values))
            if settings.strip and not (folder / "chain.png").exists():
                states = model.states(min(8, len(indices)), **options)
                write_png(folder / "chain.png", grid(states.flatten(0, 1), states.shape[1], values))
    print(f"Wrote {len(indices):,} images to {folder / 'images'}\nGrid: {folder / 'grid.png'}")


def _from_inputs(settings: Settings, path: str) -> None:
    """Draw n images for each input of a model of pairs."""
    for key in ("first", "shard", "strip"):
        if getattr(settings, key):
            raise RevgenError(f"{key} cannot be used with given. Leave it out.")
    folder, model = settings.folder(), settings.load_model()

    from revgen.data.full_size import each_input
    from revgen.evaluation.display import visible
    from revgen.images.conditions import paired
    from revgen.restoration import from_inputs

    space: Any = model.given_space or paired(model, path)  # `paired` refuses any other model.
    each = dataclasses.replace(settings, given=None, n=settings.n or 1)
    inputs = each_input(path, model)
    draws.write(each, folder, model, inputs, from_inputs, lambda x: visible(x[None], space.values))


def _indices(settings: Settings) -> range:
    """The numbers of the images that this command draws."""
    n, first, shard = settings.n or DEFAULT_N, settings.first, settings.shard
    found = re.fullmatch(r"(\d+)/(\d+)", "0/1" if shard is None else shard)
    part, parts = map(int, found.groups()) if found else (0, 0)
    if not part < parts <= n:
        raise RevgenError(
            f"shard={shard} is not possible. Give I/N, such as 0/8, with I below N and N at most n."
        )
    return range(first + n * part // parts, first + n * (part + 1) // parts)
