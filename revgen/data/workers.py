"""Work on files in parallel, in their order and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from revgen.data.decoding import File

WORKERS = min(8, os.cpu_count() or 1)
"""Threads, as Pillow decodes without the GIL, and spawned processes would rerun a user's script."""
TASK_FILES, TASK_BYTES = 16, 2**17
"""Small files are handed to a thread together, up to these limits."""

T = TypeVar("T")


def in_parallel(work: Callable[[File], T], files: Iterable[File]) -> Iterator[tuple[File, T]]:
    """Each file with its result. The threads are never far ahead, which also heeds Ctrl-C."""

    def run(task: list[File]) -> list[tuple[File, T]]:
        return [(file, work(file)) for file in task]

    with ThreadPoolExecutor(WORKERS) as pool:
        pending: deque[Future[list[tuple[File, T]]]] = deque()
        for task in _tasks(files):
            pending.append(pool.submit(run, task))
            if len(pending) > 2 * WORKERS:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def _tasks(files: Iterable[File]) -> Iterator[list[File]]:
    task, length = [], 0
    for file in files:
        task.append(file.loaded())
        length += file.length
        if len(task) == TASK_FILES or length >= TASK_BYTES:
            yield task
            task, length = [], 0
    yield task
