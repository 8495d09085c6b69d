"""Functions of tensors that are recorded once as a CUDA graph, and then replayed.

A replay launches all the function's kernels at once and runs none of its Python. The function must
therefore never wait for the device, and all that changes between calls must be in its tensors.
"""

import contextlib
import gc
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from revgen.core.compiling import compiling

TOLERANCE = 0.05
"""How far a first replay may be from the eager call, as a share of the norm of the result.

Compiled and unordered sums in bfloat16 differ by about 1%. A frozen input gives about 100%.
"""

log = logging.getLogger(__name__)


def can_record(device: torch.device) -> bool:
    """Whether this device has graphs."""
    return device.type == "cuda"


class Replayed:
    """A function from tensors, which may be nested in tuples, to one tensor.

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
        function: Callable[..., Tensor],
        name: str,
        reads: Callable[[], Sequence[Tensor]] = tuple,
        writes: Callable[[], Sequence[Tensor]] = tuple,
        compiles: bool = False,
    ) -> None:
        self.function, self.name, self.reads, self.writes = function, name, reads, writes
        self.compiles, self.failed, self.replays = compiles, False, 0
        self.addresses: list[int] | None = None
        self.inputs: list[Any] = []
        self.graph: Callable[[], Tensor] | None = None

    def __call__(self, *arguments: Any) -> Tensor:
        inputs, structure = tree_flatten(arguments)
        if self.failed:
            return self.function(*arguments)
        if self.addresses != self._addresses():
            self.graph, result = None, self.function(*arguments)
            self.addresses = self._addresses()
            self.inputs = [x if x is None else x.clone() for x in inputs]
            return result
        if _layout(inputs) != _layout(self.inputs):
            return self.function(*arguments)
        if self.graph is None:
            return self._first_replay(inputs, structure)
        self.replays += 1
        return self._replay(self.graph, inputs)

    def _addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in (*self.reads(), *self.writes())]

    def _replay(self, graph: Callable[[], Tensor], inputs: list[Any]) -> Tensor:
        for kept, given in zip(self.inputs, inputs, strict=True):
            if kept is not None:
                kept.copy_(given)
        return graph().clone()  # The next replay overwrites the output.

    def _first_replay(self, inputs: list[Any], structure: Any) -> Tensor:
        """Record and check. Only the eager call, which comes last, has any lasting effect."""
        state, device = self.writes(), inputs[0].device
        before, replayed, problem = [x.detach().clone() for x in state], None, ""
        try:
            with _undone(state, before, device), compiling(self.compiles):
                kept = tree_unflatten(self.inputs, structure)
                graph = record(lambda: self.function(*kept), device)
            with _undone(state, before, device):
                replayed = _effects(self._replay(graph, inputs), state, before)
        except Exception as error:  # CUDA, the compiler and a user's network each have their own.
            problem = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        result = self.function(*tree_unflatten(inputs, structure))
        if replayed is not None and _agree(replayed, _effects(result, state, before)):
            self.graph = graph
            return result
        self.failed, self.compiles, tried = not self.compiles, False, self.compiles
        log.warning(
            f"The CUDA graph of {self.name} cannot be used, so that goes on "
            f"{'without compiling' if tried else 'eagerly'}, and more slowly: "
            f"{problem or 'its first replay disagreed with the eager result'}."
        )
        return result


def record(function: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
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

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


def _layout(inputs: list[Any]) -> list[Any]:
    return [x if x is None else (x.shape, x.dtype, x.device) for x in inputs]


def _effects(result: Tensor, state: Sequence[Tensor], before: Sequence[Tensor]) -> list[Tensor]:
    """The result, and how far each tensor has moved."""
    moves = [now.detach().double() - old.double() for now, old in zip(state, before, strict=True)]
    return [x.float().nan_to_num(0, 0, 0) for x in (result, *moves)]


def _agree(found: list[Tensor], expected: list[Tensor]) -> bool:
    return all((a - b).norm() <= TOLERANCE * b.norm() for a, b in zip(found, expected, strict=True))


@contextlib.contextmanager
def _undone(
    state: Sequence[Tensor], before: Sequence[Tensor], device: torch.device
) -> Iterator[None]:
    """Afterwards, put back the state and the random generators."""
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for tensor, value in zip(state, before, strict=True):
            tensor.detach().copy_(value)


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
