import itertools
import threading

import pytest

from revgen.core.threads import in_thread


def test_results_come_in_order_from_another_thread_and_only_a_little_ahead():
    items = itertools.count()
    results = in_thread(lambda item: (item, threading.get_ident()), items)
    found, threads = zip(*itertools.islice(results, 5), strict=True)
    assert found == (0, 1, 2, 3, 4)
    assert threading.get_ident() not in threads
    assert next(items) == 7


def test_an_error_in_the_last_call_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(in_thread(lambda item: 1 / item, [2, 1, 0]))
