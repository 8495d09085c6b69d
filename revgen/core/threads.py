"""Work on the host, kept off the thread that feeds the GPU."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")


def in_thread(function: Callable[[A], B], items: Iterable[A], ahead: int = 2) -> Iterator[B]:
    """`map`, with the calls made in another thread, at most `ahead` items before they are needed.

    The items are drawn in the caller's thread, and an error is raised there.
    """
    with ThreadPoolExecutor(1) as pool:
        pending: deque[Future[B]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
