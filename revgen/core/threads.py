"""Prefetching on background threads, so that the main thread stays free to feed the GPU."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def in_thread[A, B](
    function: Callable[[A], B], items: Iterable[A], ahead: int = 2, threads: int = 1
) -> Iterator[B]:
    """Like `map`, but `function` runs in the background, at most `ahead` items in advance.

    Results keep their order. `items` is iterated in the caller's thread, and any exception from
    `function` is raised there.
    """
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[B]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
