"""What `inpaint`, `upscale` and `sample given=` share: writing several draws for each input."""

import dataclasses
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from revgen.cli import shared
from revgen.errors import RevgenError, check_integer
from revgen.schema import REQUIRED, PathText, setting
from revgen.settings import SamplingSettings
from revgen.storage.output import nearest_existing, whole_folder, write_json
from revgen.values import Values

PIXELS_AT_A_TIME = 2**18
ROWS_SHOWN, DRAWS_SHOWN, SIDE_SHOWN = 8, 4, 512
SPREAD_GAIN = 4
"""The grid shows the standard deviation this many times brighter than it is."""

Input = tuple[Any, ...]
"""An input's name, followed by its arrays, such as an image and its mask."""


@dataclasses.dataclass
class DrawSettings(shared.ConditionSettings, SamplingSettings, shared.BatchSettings):
    images: PathText = setting(REQUIRED, "An image file or a folder of them, at any size.")
    n: int = setting(1, "Draws for each image. With more, their mean and spread are saved too.", 1)


def write(
    settings: Any,
    folder: Path,
    model: Any,
    inputs: Iterable[Input],
    draw: Callable[..., Any],
    show: Callable[..., np.ndarray],
    **arguments: Any,
) -> None:
    """Write `images/`, `grid.png` and `samples.json`, and for several draws `mean/` and `spread/`.

    Args:
        settings: Those of `DrawSettings`, except that `images` is not needed.
        inputs: They are all read before any drawing, so that a bad one is reported at once.
        draw: Takes the model and a batch of each of the inputs' arrays, and returns the draws.
        show: Takes the arrays of one input, and returns its 8-bit picture for the grid.
        arguments: Further keyword arguments of `draw`.
    """
    from tqdm import tqdm

    from revgen.data import full_size
    from revgen.evaluation.display import stacked, write_png
    from revgen.images.sampling import Sampling
    from revgen.restoration import MAX_DRAWS

    check_integer("n", n := settings.n, 1, MAX_DRAWS)
    sampling = Sampling(**settings.subset(SamplingSettings))
    arguments |= {"n": n, "seed": settings.seed} | vars(sampling)
    label, given, rows, first = settings.labels(model), settings.given, [], 0
    if given is not None and model.given_space is not None:
        partner = full_size.partner_reader(
            given, lambda path: (x for _, x in full_size.each_input(path, model))
        )
    with tempfile.TemporaryFile(buffering=0, dir=nearest_existing(folder)) as file:
        names, inputs = _spooled(inputs, file)
        if isinstance(label, list) and len(label) not in (1, len(names)):
            raise RevgenError(
                f"There are {len(label)} labels for {len(names)} images. Give one, or one each."
            )
        labels = np.resize(np.array(label, object), len(names))
        with whole_folder(folder) as scratch, tqdm(total=len(names), unit="image", delay=2) as bar:
            for batch, *arrays in _batches(inputs, n):
                options = arguments | {"first": first, "batch_size": settings.batch_size}
                options["label"] = label and labels[first : first + len(batch)]
                if given is not None:
                    is_paired = model.given_space is not None  # If not, `draw` raises the error.
                    options["given"] = np.stack([*map(partner, batch)]) if is_paired else given
                try:
                    drawn = draw(model, *arrays, **options).numpy()
                except RevgenError as error:
                    raise RevgenError(f"{batch[0]}: {error}") from error
                for index, (draws, *parts) in enumerate(zip(drawn, *arrays, strict=True), first):
                    results = _write_draws(scratch, index, draws, model.values)
                    if index < ROWS_SHOWN:
                        rows.append(_row(show(*parts), results))
                first += len(batch)
                bar.update(len(batch))
            write_png(scratch / "grid.png", stacked(rows))
            record = arguments | sampling.resolved(model) | {"weights": model.digest()}
            write_json(scratch / "samples.json", record | {"label": label, "files": names})
    print(f"Wrote {len(names) * n:,} image{'s' * (len(names) * n > 1)} to {folder / 'images'}")
    if n > 1:
        print(f"Each pixel's mean and spread: {folder / 'mean'}, {folder / 'spread'}")
        if not sampling.exact:
            print("The spread understates the error. For error bars, add exact=true.")
    print(f"Grid: {folder / 'grid.png'}")


def _spooled(inputs: Iterable[Input], file: IO[bytes]) -> tuple[list[str], Iterator[Input]]:
    """All the names, and the inputs again. The arrays wait in `file`, as they may exceed memory."""
    names = []
    for name, *arrays in inputs:
        names.append(name)
        for array in arrays:
            np.save(file, array)
    file.seek(0)
    return names, ((name, *(np.load(file) for _ in arrays)) for name in names)


def _batches(inputs: Iterable[Input], n: int) -> Iterator[list[Any]]:
    """The names and the stacked arrays of a few consecutive inputs of one shape at a time."""
    for shapes, alike in itertools.groupby(inputs, lambda each: [x.shape for x in each[1:]]):
        count = max(1, PIXELS_AT_A_TIME // (n * shapes[0][1] * shapes[0][2]))
        while batch := list(itertools.islice(alike, count)):
            names, *arrays = zip(*batch, strict=True)
            yield [list(names), *map(np.stack, arrays)]


def _write_draws(folder: Path, index: int, draws: np.ndarray, values: Values) -> list[np.ndarray]:
    """Write one input's results, and return those to show: a few draws, their mean and spread."""
    from revgen.evaluation.display import visible, write_image

    for number, image in enumerate(draws, index * len(draws)):
        write_image(folder / "images" / f"{number:06d}", image, values)
    stride = -(-max(draws.shape[2:]) // SIDE_SHOWN)
    shown = list(visible(draws[:DRAWS_SHOWN, :, ::stride, ::stride], values))
    if len(draws) == 1:
        return shown
    mean = draws.mean(0, np.float64)
    spread = np.sqrt(_variance(draws, mean))
    mean = (mean.round() if values.is_integer else mean).astype(draws.dtype)
    write_image(folder / "mean" / f"{index:06d}", mean, values)
    write_image(folder / "spread" / f"{index:06d}", spread.astype(np.float32), Values("float32"))
    grey = (
        spread[:, ::stride, ::stride] * SPREAD_GAIN * 127.5 / np.reshape(values.scale, (-1, 1, 1))
    )
    grey = grey[None, :3] if values.alpha else grey[None]
    small = visible(mean[None, :, ::stride, ::stride], values)
    return [*shown, *small, *visible(grey.clip(0, 255).astype(np.uint8))]


def _variance(draws: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Half the mean squared difference between two independent draws, which is unbiased.

    The usual sample variance also counts the differences within antithetic pairs, which are larger.
    Two draws have no other difference, so their variance is up to twice too large.
    """
    n = len(draws)
    pairs = range(0, n - 1, 2) if n > 2 else ()
    every = n * sum((np.square(x - mean) for x in draws), np.zeros(mean.shape))
    within = sum(np.square(draws[i].astype(np.float64) - draws[i + 1]) for i in pairs)
    return np.maximum(every - within, 0) / (n * (n - 1) - 2 * len(pairs))


def _row(picture: np.ndarray, results: list[np.ndarray]) -> Any:
    """A row of the grid: the input, scaled to the height of its results, and then the results."""
    from revgen.evaluation.display import beside

    zoom = results[0].shape[1] / picture.shape[2]
    rows, columns = (
        (np.arange(round(side * zoom)) / zoom).astype(int) for side in picture.shape[2:]
    )
    return beside(picture[..., rows[:, None], columns], *(y[None] for y in results))
