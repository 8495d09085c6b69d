"""What `inpaint`, `upscale` and `sample given=` share: writing the draws for each input."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import revgen
from revgen.cli import shared
from revgen.errors import RevgenError, check_integer
from revgen.storage.output import unused_folder, whole_folder, write_json
from revgen.values import Values

SETTINGS = "n", "seed", "steps", "guidance", "exact", "precision", "class_guidance"
PIXELS_AT_A_TIME = 2**20
ROWS_SHOWN, DRAWS_SHOWN, SIDE_SHOWN = 8, 4, 512
SPREAD_GAIN = 4
"""In the grid, the spread is shown this many times brighter than it is."""

Case = tuple[Any, ...]
"""An input's name, and then its arrays."""


def write(
    config: dict[str, Any], cases: Callable[[Any], Iterable[Case]], task: str, **own: Any
) -> None:
    """Write `images/`, `grid.png` and `samples.json`, and for several draws `mean/` and `spread/`.

    Args:
        cases: From the model to the inputs.
        task: The name of the function in `revgen` that draws for a batch of their arrays.
        own: Its further arguments.
    """
    check_integer("n", n := config["n"], 1, 1024)
    folder, model = unused_folder(config["out"], "samples"), shared.image_model(config)

    from tqdm import tqdm

    from revgen.data import whole
    from revgen.evaluation.pictures import stacked, write_png

    settings = {key: config[key] for key in SETTINGS} | own
    label, given = shared.label_of(config, model), config["given"]
    if given is not None and model.given_space is not None:
        form = whole.form_for(model, given=True)
        partner = whole.partners(given, lambda path: (x for _, x in whole.each_image(path, form)))
    names: list[str] = []
    rows: list[Any] = []
    with whole_folder(folder) as scratch, tqdm(unit="image", delay=2, mininterval=1) as progress:
        for batch, *arrays in _batches(cases(model), n):
            places = range(len(names), len(names) + len(batch))
            options = settings | {"first": places.start, "batch_size": config["batch_size"]}
            options["label"] = (
                [label[i % len(label)] for i in places] if isinstance(label, list) else label
            )
            if given is not None:
                options["given"] = np.stack([*map(partner, batch)]) if model.given_space else given
            try:
                drawn = getattr(revgen, task)(model, *arrays, **options).numpy()
            except RevgenError as error:
                raise RevgenError(f"{batch[0]}: {error}") from error
            for place, draws, *inputs in zip(places, drawn, *arrays, strict=True):
                results = _write_draws(scratch, place, draws, model.values)
                if place < ROWS_SHOWN:
                    rows.append(_row(model, task, inputs, results))
            names += batch
            progress.update(len(batch))
        write_png(scratch / "grid.png", stacked(rows))
        write_json(scratch / "samples.json", settings | {"label": label, "files": names})
    print(f"Wrote {len(names) * n:,} images to {folder / 'images'}")
    if n > 1:
        print(f"Each pixel's mean and spread: {folder / 'mean'}, {folder / 'spread'}")
    print(f"Together: {folder / 'grid.png'}")


def _batches(cases: Iterable[Case], n: int) -> Iterator[list[Any]]:
    """The names and the stacked arrays of a few cases at a time, which have the same shapes."""
    for shapes, alike in itertools.groupby(cases, lambda case: [x.shape for x in case[1:]]):
        count = max(1, PIXELS_AT_A_TIME // (n * shapes[0][1] * shapes[0][2] * 16))
        while batch := list(itertools.islice(alike, count)):
            names, *arrays = zip(*batch, strict=True)
            yield [list(names), *map(np.stack, arrays)]


def _write_draws(folder: Path, place: int, draws: np.ndarray, values: Values) -> list[np.ndarray]:
    """Write one input's results, and return those to show: a few draws, their mean and spread."""
    from revgen.evaluation.pictures import visible, write_image

    for number, image in enumerate(draws, place * len(draws)):
        write_image(folder / "images" / f"{number:06d}", image, values)
    step = -(-max(draws.shape[2:]) // SIDE_SHOWN)
    shown = list(visible(draws[:DRAWS_SHOWN, :, ::step, ::step], values))
    if len(draws) == 1:
        return shown
    mean = draws.mean(0, np.float64)
    spread = np.sqrt(sum(np.square(x - mean) for x in draws) / (len(draws) - 1))
    mean = (mean.round() if values.is_integer else mean).astype(draws.dtype)
    write_image(folder / "mean" / f"{place:06d}", mean, values)
    write_image(folder / "spread" / f"{place:06d}", spread.astype(np.float32), Values("float32"))
    levels = SPREAD_GAIN * 127.5 * spread[:, ::step, ::step] / np.reshape(values.scale, (-1, 1, 1))
    levels = levels[None, :3] if values.alpha else levels[None]
    small = visible(mean[None, :, ::step, ::step], values)
    return [*shown, *small, *visible(levels.clip(0, 255).astype(np.uint8))]


def _row(model: Any, task: str, inputs: list[np.ndarray], results: list[np.ndarray]) -> Any:
    """The input, at the size of its results, and then those."""
    from revgen.evaluation.pictures import beside, visible, with_grey_holes

    values = model.given_space.values if task == "translate" else model.values
    x = with_grey_holes(inputs[0], inputs[1], values) if task == "inpaint" else inputs[0]
    zoom = results[0].shape[1] / x.shape[1]
    rows, columns = ((np.arange(round(side * zoom)) / zoom).astype(int) for side in x.shape[1:])
    return beside(
        visible(x[None][..., rows[:, None], columns], values), *(y[None] for y in results)
    )
