"""Functions of tensors that are recorded once as a CUDA graph, and then replayed.

A replay launches all the function's kernels at once and runs none of its Python. The function must
therefore never wait for the device, and all that changes between calls must be in its tensors.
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
"""How far each result of a first replay may be from the eager one, as a share of its norm.

That leaves room for compiled and unordered sums in bfloat16. Other inputs give far more.
"""
LEAST_NUMBER = 0.1
"""A single number, such as a loss, counts as at least this large: it may be near zero by chance."""

log = logging.getLogger(__name__)


def can_record(device: torch.device) -> bool:
    """Whether this device has graphs."""
    return device.type == "cuda"


class Replayed:
    """A function from tensors to tensors. Both may be nested in tuples.

    The first call is eager. The second records the function on the first one's inputs, and checks a
    replay on its own inputs against an eager call. Later calls are replays. If the recording fails
    or the check does, that is logged and all calls stay eager, as do calls with other shapes.

    Args:
        name: What the function computes, for the log.
        reads: Gives the other tensors that the function reads. If they move, it is recorded anew.
        writes: Gives the tensors that it changes in place.
        compiles: Whether to record the `compilable` functions compiled.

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
            return self._beside_graph(arguments)
        if self.graph is None:
            return self._first_replay(inputs, structure)
        self.replays += 1
        return self._replay(self.graph, inputs)

    def _beside_graph(self, arguments: tuple[Any, ...]) -> Any:
        """An eager call. If the graph leaves it no memory, the graph goes until it is needed."""
        if self.graph is not None:
            with contextlib.suppress(torch.OutOfMemoryError):
                return self.function(*arguments)
            self.graph = None
        return self.function(*arguments)

    def _addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in (*self.reads(), *self.writes())]

    def _replay(self, graph: Callable[[], Any], inputs: list[Any]) -> Any:
        for kept, given in zip(self.inputs, inputs, strict=True):
            if kept is not None:
                kept.copy_(given)
        return tree_map(Tensor.clone, graph())  # The next replay overwrites the output.

    def _first_replay(self, inputs: list[Any], structure: Any) -> Any:
        """Record and check. Only the eager call has any lasting effect.

        It comes first, because a graph keeps its memory, and there may not be enough for both.
        """
        state, device, problem = self.writes(), inputs[0].device, ""
        before = [x.detach().clone() for x in state]
        with _same_noise(device):
            result = self.function(*tree_unflatten(inputs, structure))
        after = [x.detach().clone() for x in state]
        try:
            kept = tree_unflatten(self.inputs, structure)
            with _same_noise(device), compiling(self.compiles):
                graph = record(lambda: self.function(*kept), device)
            _assign(state, before)
            results = tree_leaves(self._replay(graph, inputs)), tree_leaves(result)
            moves = ((x - old, new - old) for x, old, new in zip(state, before, after, strict=True))
            if all(map(_agree, *results)) and all(itertools.starmap(_agree, moves)):
                self.graph = graph
                return result
        except Exception as error:  # CUDA, the compiler and a user's network each have their own.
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
    """A function that replays this one, always into the same output. Warming up runs it twice."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            function()  # Compiles the kernels, which a recording must not do.
            with _no_waiting():  # A wait found now is harmless, unlike one that aborts a recording.
                function()
            # Other threads, such as a data loader's, may go on using CUDA meanwhile.
            with (
                _own_memory(),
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
    size = expected.norm().clamp(min=0 if expected.ndim else LEAST_NUMBER)
    return bool((found - expected).norm() <= TOLERANCE * size)


def _assign(state: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(state, values, strict=True):
        tensor.detach().copy_(value)


def _same_noise(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Afterwards the random generators are put back, for a network that draws noise of its own."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


@contextlib.contextmanager
def _no_waiting() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch says that it does not detect every wait.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


@contextlib.contextmanager
def _own_memory() -> Iterator[None]:
    """Give a recording its own cuBLAS workspace, since Lightning frees the shared ones in a fit.

    The collector waits meanwhile: freeing an older graph would abort the recording.
    """
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        torch._C._cuda_clearCublasWorkspaces()
        stack.callback(torch._C._cuda_clearCublasWorkspaces)
        yield
