"""CUDA graphs: capturing a function of tensors once, and replaying it afterwards.

A replay launches all the function's kernels at once and runs none of its Python. The function must
therefore never synchronise with the device, and anything that changes between calls must be in a
tensor.
"""

import contextlib
import gc
import itertools
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from revgen.core.compiling import compiling

TOLERANCE = 0.05
"""The relative error, in norm, by which the first replay may differ from the eager result.

It allows for compiled or reordered sums in bfloat16. A graph with stale inputs is off by far more.
"""
MIN_SCALAR_SIZE = 0.1
"""A scalar such as a loss may be near zero by chance, so it counts as at least this large."""

log = logging.getLogger(__name__)


def can_record(device: torch.device) -> bool:
    """Whether this device supports CUDA graphs."""
    return device.type == "cuda"


class Replayed:
    """Wraps a function of tensors so that repeated calls replay a CUDA graph.

    Arguments and results may be nested in tuples. The first call is eager. The second captures the
    graph on the first call's inputs, then replays it on the new inputs and compares that with an
    eager call. Later calls are replays. If the capture or the comparison fails, a warning is logged
    and all calls stay eager. Calls with other shapes are always eager.

    Args:
        name: What the function computes, for the log.
        reads: Returns the tensors that the function reads besides its arguments, such as weights.
            If they move in memory, the graph is captured again.
        writes: Returns the tensors that the function changes in place.
        compiles: Whether to capture the compiled versions of `compilable` functions.

    Attributes:
        replays: How many results have come from the graph.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        reads: Callable[[], Sequence[Tensor]] = tuple,
        writes: Callable[[], Sequence[Tensor]] = tuple,
        compiles: bool = False,
    ) -> None:
        self.function, self.name, self.reads, self.writes = function, name, reads, writes
        self.compiles, self.failed, self.replays = compiles, False, 0
        self.addresses: list[int] | None = None
        self.inputs: list[Any] = []
        self.graph: Callable[[], Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        inputs, structure = tree_flatten(arguments)
        if self.failed:
            return self.function(*arguments)
        if self.addresses != self._addresses():
            self.graph, result = None, self.function(*arguments)
            self.addresses = self._addresses()
            self.inputs = [x if x is None else x.clone() for x in inputs]
            return result
        if _layout(inputs) != _layout(self.inputs):
            return self._eager_call(arguments)
        if self.graph is None:
            return self._first_replay(inputs, structure)
        self.replays += 1
        return self._replay(self.graph, inputs)

    def _eager_call(self, arguments: tuple[Any, ...]) -> Any:
        """Call the function eagerly. If that runs out of memory, free the graph and try again."""
        if self.graph is not None:
            with contextlib.suppress(torch.OutOfMemoryError):
                return self.function(*arguments)
            self.graph = None
        return self.function(*arguments)

    def _addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in (*self.reads(), *self.writes())]

    def _replay(self, graph: Callable[[], Any], inputs: list[Any]) -> Any:
        for static, given in zip(self.inputs, inputs, strict=True):
            if static is not None:
                static.copy_(given)
        return tree_map(Tensor.clone, graph())  # The next replay overwrites the output.

    def _first_replay(self, inputs: list[Any], structure: Any) -> Any:
        """Capture the graph and check it against an eager call, whose result and effects are kept.

        The eager call goes first, because a graph holds on to its memory and both may not fit.
        """
        state, device, problem = self.writes(), inputs[0].device, ""
        before = [x.detach().clone() for x in state]
        with _restoring_rng(device):
            result = self.function(*tree_unflatten(inputs, structure))
        after = [x.detach().clone() for x in state]
        try:
            static = tree_unflatten(self.inputs, structure)
            with _restoring_rng(device), compiling(self.compiles):
                graph = record(lambda: self.function(*static), device)
            _assign(state, before)
            results = tree_leaves(self._replay(graph, inputs)), tree_leaves(result)
            changes = (
                (x - old, new - old) for x, old, new in zip(state, before, after, strict=True)
            )
            if all(map(_agree, *results)) and all(itertools.starmap(_agree, changes)):
                self.graph = graph
                return result
        except Exception as error:  # CUDA, the compiler and user code raise different types.
            problem = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        finally:
            _assign(state, after)
        log.warning(
            f"The CUDA graph of {self.name} cannot be used, so that goes on "
            f"{'without compiling' if self.compiles else 'eagerly'}, and more slowly: "
            f"{problem or 'its first replay disagreed with the eager result'}."
        )
        self.failed = not self.compiles  # Otherwise the next call records again, uncompiled.
        self.compiles = False
        return result


def record(function: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """Capture `function` after two warm-up calls, and return a function that replays it.

    Every replay writes to, and returns, the same output tensors.
    """
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            function()  # Compile the kernels now, which is not allowed during a capture.
            with _forbid_sync():  # A sync fails harmlessly here, but would abort the capture.
                function()
            # Other threads, such as a data loader's, may go on using CUDA meanwhile.
            with (
                _isolated_capture(),
                torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
            ):
                output = function()
    finally:
        torch.cuda.current_stream(device).wait_stream(stream)

    def replay() -> Any:
        graph.replay()
        return output

    return replay


def _layout(inputs: list[Any]) -> list[Any]:
    return [x if x is None else (x.shape, x.dtype, x.device) for x in inputs]


def _agree(found: Tensor, expected: Tensor) -> bool:
    found, expected = (x.detach().float().nan_to_num(0, 0, 0) for x in (found, expected))
    size = expected.norm().clamp(min=0 if expected.ndim else MIN_SCALAR_SIZE)
    return bool((found - expected).norm() <= TOLERANCE * size)


def _assign(state: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(state, values, strict=True):
        tensor.detach().copy_(value)


def _restoring_rng(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Restore the random generators on exit, in case the network draws noise of its own."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


@contextlib.contextmanager
def _forbid_sync() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that it cannot detect every sync.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


@contextlib.contextmanager
def _isolated_capture() -> Iterator[None]:
    """Give a capture its own cuBLAS workspace, since Lightning frees the shared ones during a fit.

    Garbage collection is paused meanwhile, because freeing an older graph would abort the capture.
    """
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        torch._C._cuda_clearCublasWorkspaces()
        stack.callback(torch._C._cuda_clearCublasWorkspaces)
        yield
