"""What `inpaint`, `upscale` and `sample given=` share: writing the draws for each input."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from revgen.cli import shared
from revgen.errors import RevgenError, check_integer
from revgen.storage.output import whole_folder, write_json
from revgen.values import Values

SETTINGS = "n", "seed", "steps", "guidance", "exact", "precision", "class_guidance"
PIXELS_AT_A_TIME = 2**18
ROWS_SHOWN, DRAWS_SHOWN, SIDE_SHOWN = 8, 4, 512
SPREAD_GAIN = 4
"""In the grid, the spread is shown this many times brighter than it is."""

Case = tuple[Any, ...]
"""An input's name, and then its arrays."""


def write(
    config: dict[str, Any],
    folder: Path,
    model: Any,
    cases: Callable[[], Iterable[Case]],
    function: Callable[..., Any],
    show: Callable[..., np.ndarray],
    **own: Any,
) -> None:
    """Write `images/`, `grid.png` and `samples.json`, and for several draws `mean/` and `spread/`.

    Args:
        cases: Reads the inputs. It is called twice, so that a bad one is met before any drawing.
        function: Draws for the model and a batch of the inputs' arrays.
        show: From the arrays of one input to its `visible` image.
        own: Further arguments of `function`.
    """
    from tqdm import tqdm

    from revgen.data import full_size
    from revgen.evaluation.display import stacked, write_png
    from revgen.restoration import MAX_DRAWS

    check_integer("n", n := config["n"], 1, MAX_DRAWS)
    settings = {key: config[key] for key in SETTINGS} | own
    names, label, given = (
        [case[0] for case in cases()],
        shared.label_of(config, model),
        config["given"],
    )
    if isinstance(label, list) and len(label) not in (1, len(names)):
        raise RevgenError(
            f"There are {len(label)} labels for {len(names)} images. Give one, or one each."
        )
    labels = np.resize(np.array(label, object), len(names))
    if given is not None and model.given_space is not None:
        partner = full_size.partner_reader(
            given, lambda path: (x for _, x in full_size.each_input(path, model))
        )
    rows, first = [], 0
    with whole_folder(folder) as scratch, tqdm(total=len(names), unit="image", delay=2) as progress:
        for batch, *arrays in _batches(cases(), n):
            options = settings | {"first": first, "batch_size": config["batch_size"]}
            options["label"] = label and labels[first : first + len(batch)]
            if given is not None:
                options["given"] = np.stack([*map(partner, batch)]) if model.given_space else given
            try:
                drawn = function(model, *arrays, **options).numpy()
            except RevgenError as error:
                raise RevgenError(f"{batch[0]}: {error}") from error
            for place, (draws, *inputs) in enumerate(zip(drawn, *arrays, strict=True), first):
                results = _write_draws(scratch, place, draws, model.values)
                if place < ROWS_SHOWN:
                    rows.append(_row(show(*inputs), results))
            first += len(batch)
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
        count = max(1, PIXELS_AT_A_TIME // (n * shapes[0][1] * shapes[0][2]))
        while batch := list(itertools.islice(alike, count)):
            names, *arrays = zip(*batch, strict=True)
            yield [list(names), *map(np.stack, arrays)]


def _write_draws(folder: Path, place: int, draws: np.ndarray, values: Values) -> list[np.ndarray]:
    """Write one input's results, and return those to show: a few draws, their mean and spread."""
    from revgen.evaluation.display import visible, write_image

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


def _row(given: np.ndarray, results: list[np.ndarray]) -> Any:
    """The input, at the height of its results, and then those."""
    from revgen.evaluation.display import beside

    zoom = results[0].shape[1] / given.shape[2]
    rows, columns = ((np.arange(round(side * zoom)) / zoom).astype(int) for side in given.shape[2:])
    return beside(given[..., rows[:, None], columns], *(y[None] for y in results))
