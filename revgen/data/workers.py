"""Processing files on several threads, in order and with bounded memory."""

import os
from collections.abc import Callable, Iterable, Iterator

from revgen.core.threads import in_thread
from revgen.data.decoding import File

WORKERS = min(8, os.cpu_count() or 1)
"""Threads suffice, as Pillow releases the GIL. Spawned processes would rerun the user's script."""
TASK_FILES, TASK_BYTES = 16, 2**17
"""Small files are batched into one task, up to this many files or bytes."""


def in_parallel[T](work: Callable[[File], T], files: Iterable[File]) -> Iterator[tuple[File, T]]:
    """Yield (file, work(file)) in order. Few tasks are queued, so Ctrl-C takes effect quickly."""

    def run(task: list[File]) -> list[tuple[File, T]]:
        return [(file, work(file)) for file in task]

    for results in in_thread(run, _tasks(files), ahead=2 * WORKERS, threads=WORKERS):
        yield from results


def _tasks(files: Iterable[File]) -> Iterator[list[File]]:
    task, length = [], 0
    for file in files:
        task.append(file.loaded())
        length += file.length
        if len(task) == TASK_FILES or length >= TASK_BYTES:
            yield task
            task, length = [], 0
    yield task
