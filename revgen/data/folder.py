"""A folder of image files, decoded once into the cache."""

import array
import contextlib
import functools
import os
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from tqdm import tqdm

from revgen.data import files
from revgen.data.arrangement import Collection
from revgen.data.cache import Entry, cache_folder, cached, check_room
from revgen.data.files import Decoded
from revgen.data.images import Size, choose_size
from revgen.data.listing import Listing, complaint, list_files, splits_and_classes
from revgen.data.pictures import WHITE_16, pixel_art_notes, turn_upright
from revgen.data.pixels import digest, evenly, with_channels
from revgen.errors import RevgenError
from revgen.storage.output import PathLike

WORKERS = min(8, os.cpu_count() or 1)
"""Threads, as Pillow decodes without the GIL, and spawned processes would rerun a user's script."""
LOWER_WHITES = (2**8 - 1, 2**10 - 1, 2**12 - 1)


def read_folder(folder: Path, size: Size, cache: PathLike | None, white: int = 0) -> Collection:
    """A folder's images, in the order of their paths. `white` is as in `read_images`."""
    listing = list_files(folder)
    version = digest(listing.stamps.tobytes() + repr(files.formats()).encode())
    build = functools.partial(_build, folder, listing, size)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")  # These name no file. `skipped` does.
        entry = cached(folder, size, version, functools.partial(build, 0), cache)
        if white and entry.facts["white"] not in (0, white):
            apart = cache_folder(cache) / f"white-{white}"
            entry = cached(folder, size, version, functools.partial(build, white), apart)
    names = [listing.names[place] for place in entry.facts["places"]]
    held_out, classes = splits_and_classes(names)
    return Collection(
        entry.pixels,
        entry.facts["traits"],
        classes,
        held_out,
        files=names,
        skipped=sorted(listing.skipped + entry.facts["skipped"].tolist()),
        notes=entry.facts["notes"].tolist(),
        white=int(entry.facts["white"]),
    )


def _build(
    folder: Path,
    listing: Listing,
    size: Size,
    white: int,
    file: BinaryIO,
    earlier: Entry | None,
) -> dict[str, ArrayLike]:
    names = listing.names
    target = choose_size(size, filter(None, (files.upright_size(folder / name) for name in names)))
    claimed = sum(name.lower().endswith(files.image_suffixes()) for name in names)
    check_room(file, (claimed, 3, *target))
    rows = _reusable_rows(earlier, target)

    def fetch(white: int, place: int) -> Decoded | str:
        if earlier and (row := rows.get(int(listing.stamps[place]))) is not None:
            return Decoded(with_channels(earlier.pixels.array[row], 3), -1)
        return files.decode(folder / names[place], target, white)

    places, peaks, skipped = _write(file, names, functools.partial(fetch, white or WHITE_16))
    if len(places) == 0:
        raise _no_images(folder, names, listing.skipped + skipped)
    notes = [f"16-bit files are read as the model's own were, with {white} as white."]
    if not white:
        white, notes = choose_white(peaks)
        if white in LOWER_WHITES:
            file.truncate(file.seek(0))
            places, peaks, skipped = _write(file, names, functools.partial(fetch, white))
    some = [names[place] for place in places[evenly(len(places), 8)]]
    notes += pixel_art_notes(_pictures(folder, some), target)
    return {
        "shape": (len(places), 3, *target),
        "places": places,
        "stamps": listing.stamps[places],
        "peaks": peaks,
        "white": white,
        "skipped": skipped,
        "notes": notes,
    }


def _reusable_rows(earlier: Entry | None, size: tuple[int, int]) -> dict[int, int]:
    """By its stamp, the row of each 8-bit file. How others are scaled depends on the whole set."""
    if earlier is None or earlier.pixels.array.shape[2:] != size:
        return {}
    rows = np.flatnonzero(earlier.facts["peaks"] < 0)
    return dict(zip(earlier.facts["stamps"][rows].tolist(), rows.tolist(), strict=True))


def _write(
    file: BinaryIO, names: Sequence[str], fetch: Callable[[int], Decoded | str]
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Write the images in order. Returns their places in `names`, their peaks, and the skipped."""
    places, peaks, skipped = array.array("i"), array.array("i"), []
    results = tqdm(
        _in_parallel(fetch, len(names)), "Reading", len(names), unit="file", delay=2, mininterval=1
    )
    for place, result in enumerate(results):
        if isinstance(result, Decoded):
            file.write(result.pixels.tobytes())
            places.append(place)
            peaks.append(result.peak)
        elif result:
            skipped.append(complaint(names[place], result))
    return np.array(places), np.array(peaks), skipped


def _in_parallel(fetch: Callable[[int], Decoded | str], count: int) -> Iterator[Decoded | str]:
    """`Executor.map`, but never far ahead of the reader: that bounds memory and heeds Ctrl-C."""
    with ThreadPoolExecutor(WORKERS) as pool:
        pending: deque[Future[Decoded | str]] = deque()
        for place in range(count):
            pending.append(pool.submit(fetch, place))
            if len(pending) > 4 * WORKERS:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def choose_white(peaks: np.ndarray) -> tuple[int, list[str]]:
    """The value of white in 16-bit files, which sensors often fill with fewer bits, or 0."""
    if (peak := int(peaks.max())) <= 0:
        return 0, []
    if peak <= LOWER_WHITES[-1]:
        white = next(white for white in LOWER_WHITES if peak <= white)
        return white, [
            f"No 16-bit file has a value above {peak}, so they are read as "
            f"{white.bit_length()}-bit data, with {white} as white."
        ]
    if dark := ((peaks > 0) & (peaks <= LOWER_WHITES[-1])).sum():
        return WHITE_16, [
            f"Some 16-bit files ({dark:,}) are nearly black beside the others. If they hold 12-bit "
            "data, multiply their values by 16."
        ]
    return WHITE_16, []


def _pictures(folder: Path, names: Sequence[str]) -> Iterator[Image.Image]:
    """The pictures at their full size, leaving out very large ones."""
    for name in names:
        with contextlib.suppress(files.Unreadable), files.opened(folder / name) as picture:
            if picture.width * picture.height <= files.LARGE_PIXELS:
                turn_upright(picture)
                yield picture


def _no_images(folder: Path, names: Sequence[str], skipped: Sequence[str]) -> RevgenError:
    if skipped:
        return RevgenError(f"There are no readable images in {folder}. {summarise(skipped)}")
    kinds = Counter(Path(name).suffix.lower() or "unmarked" for name in names)
    holds = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common(3))
    return RevgenError(
        f"There are no images in {folder}{f', only other files ({holds})' if holds else ''}. "
        "Give a folder of image files, such as PNG or JPEG, or the path of one .npy file."
    )


def summarise(skipped: Sequence[str], most: int = 5) -> str:
    """How many files were skipped, and the first few."""
    count = f"{len(skipped):,} file{'s' * (len(skipped) > 1)}"
    return f"Skipped {count}: {'; '.join(skipped[:most])}{'; ...' * (len(skipped) > most)}"
