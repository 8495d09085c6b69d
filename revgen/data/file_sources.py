"""The files of a source, loose or inside archives and tables, and a survey of their images."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from revgen.data import archives, decoding, tables
from revgen.data.decoding import File
from revgen.data.layout import CONTAINER
from revgen.data.listing import complaint, list_files
from revgen.data.prepared import digest, evenly_spaced
from revgen.data.spec import SURVEYED, Header
from revgen.data.workers import in_parallel

ODD_PICTURES = 20
"""So many pictures beside archives, tables or arrays are taken for covers and figures."""
SURVEYED_CONTAINERS = 4


class Survey(NamedTuple):
    """What a sample of a source's images is like.

    Attributes:
        headers: Each kind of image in the sample, with its count.
        images: About how many images the source has.
        is_packed: Whether they are those in archives or tables, in place of loose files.
    """

    headers: list[tuple[Header, int]]
    images: int
    is_packed: bool


class Contents(NamedTuple):
    """A source that is made of files.

    Attributes:
        version: Changes with any of them.
        survey: Looks at a sample, given how many channels are expected.
        files: Given `is_packed`, yields the files, and adds what it cannot read to the list.
    """

    version: object
    survey: Callable[[int | None], Survey]
    files: Callable[[bool, list[str]], Iterator[File]]


def of(source: Path | str, loose_only: bool = False) -> Contents:
    """Those of a path, or of an address on the hub."""
    return _on_disk(source, loose_only) if isinstance(source, Path) else _on_the_hub(source)


def _on_the_hub(address: str) -> Contents:
    """The rows of a Hugging Face data set."""
    splits = tables.from_hub(address)

    def survey(channels: int | None) -> Survey:
        some = {
            name: x.select(evenly_spaced(len(x), SURVEYED)) for name, x in splits.items() if len(x)
        }
        headers = _survey(tables.hub_rows(address, some), 1, True, channels).headers
        return Survey(headers, sum(map(len, splits.values())), True)

    version = [(name, split._fingerprint) for name, split in splits.items()]
    return Contents(version, survey, lambda *_: tables.hub_rows(address, splits))


def _on_disk(path: Path, loose_only: bool) -> Contents:
    """The files of a folder, or one file. Archives and tables count if few images are loose."""
    listing, is_folder = list_files(path), path.is_dir()
    containers = [] if loose_only else [name for name in listing.names if CONTAINER.search(name)]

    def loose(places: Iterable[int]) -> Iterator[File]:
        for place in places:
            name, length = listing.names[place], int(listing.lengths[place])
            yield File(
                name, path / name if is_folder else path, length, None, int(listing.stamps[place])
            )

    def inside(name: str, skipped: list[str]) -> Iterator[File]:
        read = tables.parquet_rows if name.lower().endswith(".parquet") else archives.members
        return read(path / name, f"{name}/", skipped) if is_folder else read(path, "", skipped)

    def survey(channels: int | None) -> Survey:
        suffixes, places = decoding.image_suffixes(), range(len(listing.names))
        claiming = [i for i in places if listing.names[i].lower().endswith(suffixes)] or places
        some = heapq.nsmallest(SURVEYED, claiming, key=lambda i: _rank(listing.names[i]))
        found = _survey(loose(some), len(claiming) / max(1, len(some)), False, channels)
        packed_bytes = (
            listing.lengths[[bool(CONTAINER.search(x)) for x in listing.names]].sum()
            if containers
            else 0
        )
        is_few = found.images <= ODD_PICTURES or packed_bytes > 2 * listing.lengths[claiming].sum()
        if not (containers and is_few):
            return found
        shards = [containers[i] for i in evenly_spaced(len(containers), SURVEYED_CONTAINERS)]
        members = (file for name in shards for file in inside(name, []))
        packed = _survey(members, len(containers) / len(shards), True, channels)
        return packed if packed.images > 2 * found.images or not is_folder else found

    def all_files(is_packed: bool, skipped: list[str]) -> Iterator[File]:
        skipped += listing.skipped
        for file in loose(range(len(listing.names))):
            if not (loose_only or is_packed) and CONTAINER.search(file.name):
                skipped.append(
                    complaint(file.name, "beside loose images; to read it, give its path")
                )
            elif is_packed and CONTAINER.search(file.name):
                yield from inside(file.name, skipped)
            elif is_packed and decoding.headers(file):
                skipped.append(complaint(file.name, "a loose picture beside archives or tables"))
            else:
                yield file

    version = digest(
        listing.stamps.tobytes() + ascii((listing.skipped, decoding.formats())).encode()
    )
    return Contents(version, survey, all_files)


def _rank(name: str) -> int:
    return digest(
        name.rsplit(".", 1)[0].encode(errors="replace")
    )  # Pairs differ in their suffixes.


def _survey(found: Iterable[File], share: float, is_packed: bool, channels: int | None) -> Survey:
    """Of a random sample of the files that hold images. They are one in `share` of all."""
    ranks: list[int] = []  # the negatives of the lowest so far
    count = 0

    def sampled() -> Iterator[File]:
        nonlocal count
        for file in found:
            if not is_packed or file.is_row or file.suffix in decoding.image_suffixes():
                count, rank = count + 1, -_rank(file.name)
                push = heapq.heappush if len(ranks) < SURVEYED else heapq.heappushpop
                if push(ranks, rank) != rank:
                    yield file

    looked = [
        (-_rank(file.name), kinds)
        for file, kinds in in_parallel(lambda x: decoding.headers(x, channels), sampled())
    ]
    headers: Counter[Header] = sum((kinds for rank, kinds in looked if rank >= ranks[0]), Counter())
    images = round(headers.total() * share * count / max(1, len(ranks)))
    return Survey(list(headers.items()), images, is_packed)
