"""Regional compilation: marked functions run through `torch.compile` inside `compiling()`."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch

MAX_RECOMPILES = 256
"""A function is compiled once for each input shape. torch's default limit is only 8."""

_thread = threading.local()


def compilable[Function: Callable[..., Any]](function: Function) -> Function:
    """Mark a pure function of tensors, or a layer's `forward`, to be compiled in `compiling()`."""
    compiled = functools.cache(lambda: torch.compile(function, dynamic=False))

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or not getattr(_thread, "compiles", False):
            return function(*arguments)
        return compiled()(*arguments)

    return cast(Function, call)


@contextlib.contextmanager
def compiling(enabled: bool = True) -> Iterator[None]:
    """Use compiled versions of the marked functions in this thread. Others are not affected."""
    if not enabled:
        yield
        return
    import torch._dynamo  # Imported late, because it takes a second or two.

    _thread.compiles = True
    try:
        with torch._dynamo.config.patch(recompile_limit=MAX_RECOMPILES):
            yield
    finally:
        _thread.compiles = False
