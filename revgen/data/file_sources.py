"""Sources that consist of files: loose images, archives, parquet tables and Hugging Face data sets.

Each offers a quick survey of a sample of its images, and an iterator over all its files.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from revgen.data import archives, decoding, tables
from revgen.data.decoding import File
from revgen.data.layout import CONTAINER
from revgen.data.listing import list_files, skip_note
from revgen.data.prepared import digest, evenly_spaced
from revgen.data.spec import SURVEY_SIZE, Header
from revgen.data.workers import in_parallel

MAX_STRAY_PICTURES = 20
"""Up to this many pictures beside archives, tables or arrays are assumed not to be the data."""
SURVEYED_CONTAINERS = 4


class Survey(NamedTuple):
    """The sizes and dtypes in a sample of a source's images.

    Attributes:
        headers: Each distinct header in the sample, with its count.
        images: An estimate of the number of images in the whole source.
        is_packed: Whether the data are the images in archives or tables, rather than loose files.
    """

    headers: list[tuple[Header, int]]
    images: int
    is_packed: bool


class FileSource(NamedTuple):
    """A source that consists of files.

    Attributes:
        version: A value that changes whenever any of the files does.
        survey: Takes the expected number of channels, or None, and surveys a sample.
        files: Takes the survey's `is_packed` and a list. Yields every file, and appends a note to
            the list for each one that it skips.
    """

    version: object
    survey: Callable[[int | None], Survey]
    files: Callable[[bool, list[str]], Iterator[File]]


def open_source(source: Path | str, loose_only: bool = False) -> FileSource:
    """Open a path or a hub address. With `loose_only`, archives and tables are not looked into."""
    return _on_disk(source, loose_only) if isinstance(source, Path) else _on_the_hub(source)


def _on_the_hub(address: str) -> FileSource:
    """Open a Hugging Face data set, whose rows act as files."""
    splits = tables.from_hub(address)

    def survey(channels: int | None) -> Survey:
        some = {
            k: x.select(evenly_spaced(len(x), SURVEY_SIZE)) for k, x in splits.items() if len(x)
        }
        headers = _survey(tables.hub_rows(address, some), 1, True, channels).headers
        return Survey(headers, sum(map(len, splits.values())), True)

    version = [(name, split._fingerprint) for name, split in splits.items()]
    return FileSource(version, survey, lambda *_: tables.hub_rows(address, splits))


def _on_disk(path: Path, loose_only: bool) -> FileSource:
    """Open a folder or a single file.

    If there are both loose images and containers (archives or tables), the survey decides which
    of the two are the data. The others are reported as skipped.
    """
    listing, is_folder = list_files(path), path.is_dir()
    names, indices = listing.names, range(len(listing.names))
    containers = [] if loose_only else [i for i in indices if CONTAINER.search(names[i])]

    def loose(i: int) -> File:
        location = path / names[i] if is_folder else path
        return File(names[i], location, int(listing.lengths[i]), stamp=int(listing.stamps[i]))

    def inside(name: str, skipped: list[str]) -> Iterator[File]:
        read = tables.parquet_rows if name.lower().endswith(".parquet") else archives.members
        return read(path / name, f"{name}/", skipped) if is_folder else read(path, "", skipped)

    def survey(channels: int | None) -> Survey:
        suffixes = decoding.image_suffixes()
        images = [i for i in indices if names[i].lower().endswith(suffixes)] or indices
        sample = heapq.nsmallest(SURVEY_SIZE, images, key=lambda i: _rank(names[i]))
        found = _survey(map(loose, sample), len(images) / max(1, len(sample)), False, channels)
        is_outweighed = listing.lengths[containers].sum() > 2 * listing.lengths[images].sum()
        if not (containers and (found.images <= MAX_STRAY_PICTURES or is_outweighed)):
            return found
        shards = [containers[i] for i in evenly_spaced(len(containers), SURVEYED_CONTAINERS)]
        members = (file for i in shards for file in inside(names[i], []))
        packed = _survey(members, len(containers) / len(shards), True, channels)
        return packed if packed.images > 2 * found.images or not is_folder else found

    def all_files(is_packed: bool, skipped: list[str]) -> Iterator[File]:
        skipped += listing.skipped
        for file in map(loose, indices):
            is_container = not loose_only and CONTAINER.search(file.name)
            if is_container and is_packed:
                yield from inside(file.name, skipped)
            elif is_container:
                reason = "beside loose images; to read it, give its path"
                skipped.append(skip_note(file.name, reason))
            elif is_packed and decoding.headers(file):
                skipped.append(skip_note(file.name, "a loose picture beside archives or tables"))
            else:
                yield file

    content = listing.stamps.tobytes() + ascii((listing.skipped, decoding.formats())).encode()
    return FileSource(digest(content), survey, all_files)


def _rank(name: str) -> int:
    """A pseudo-random sort key. It ignores the suffix, so both sides of a pair sample alike."""
    return digest(name.rsplit(".", 1)[0].encode(errors="replace"))


def _survey(files: Iterable[File], scale: float, is_packed: bool, channels: int | None) -> Survey:
    """Read the headers of the SURVEY_SIZE image files with the lowest `_rank`, in a single pass.

    The whole source has about `scale` times as many files as `files` yields.
    """
    ranks: list[int] = []  # A heap of the lowest ranks so far, negated.
    count = 0

    def sampled() -> Iterator[File]:
        nonlocal count
        for file in files:
            if not is_packed or file.is_row or file.suffix in decoding.image_suffixes():
                count, rank = count + 1, -_rank(file.name)
                push = heapq.heappush if len(ranks) < SURVEY_SIZE else heapq.heappushpop
                if push(ranks, rank) != rank:
                    yield file

    results = in_parallel(lambda file: decoding.headers(file, channels), sampled())
    ranked = [(-_rank(file.name), counts) for file, counts in results]
    headers: Counter[Header] = sum((x for rank, x in ranked if rank >= ranks[0]), Counter())
    images = round(headers.total() * scale * count / max(1, len(ranks)))
    return Survey(list(headers.items()), images, is_packed)
