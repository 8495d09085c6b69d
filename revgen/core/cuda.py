"""The CUDA path: when the Triton kernel is used, and the replay of a function as a CUDA graph."""

import contextlib
import functools
import gc
import importlib.util
import warnings
import weakref
from collections.abc import Callable, Iterator

import torch
from torch import Tensor


def solver(like: Tensor) -> Callable[..., Tensor] | None:
    """The fused inverse, if it serves tensors of this device and type."""
    return _kernel(like.device) if like.is_cuda and like.dtype == torch.float32 else None


@functools.cache
def _kernel(device: torch.device) -> Callable[..., Tensor] | None:
    if importlib.util.find_spec("triton") is None:  # as on Windows
        return None
    try:
        from revgen.core.kernel import solve

        ones = torch.ones(2, 1, device=device)
        solve(ones[0], (ones / 2).log(), ones, ones)
    except Exception as error:  # Triton also needs a C compiler and a recent GPU.
        warnings.warn(f"Triton does not work here, so sampling is slower: {error}", stacklevel=2)
        return None
    return solve


class Graph:
    """A function of one batch, recorded once as a CUDA graph and then replayed.

    The function must treat the rows of its batch independently, and never wait for the device.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], example: Tensor) -> None:
        self.input, self.graph = example.clone(), torch.cuda.CUDAGraph()
        with torch.cuda.device(example.device):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                function(self.input)  # Compiles the kernels, which a recording must not do.
            torch.cuda.current_stream().wait_stream(stream)
            # Other threads, such as a data loader's, may go on using CUDA meanwhile.
            with (
                _own_memory(),
                torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"),
            ):
                self.output = function(self.input)

    def __call__(self, batch: Tensor) -> Tensor:
        """The function's value on a batch no longer than the example."""
        self.input[: len(batch)] = batch
        self.graph.replay()
        return self.output[: len(batch)].clone()  # The next replay overwrites the output.


_graphs: weakref.WeakKeyDictionary[object, tuple[object, Graph]] = weakref.WeakKeyDictionary()
"""Each owner's latest graph. It lives outside the owner, which can then be copied and pickled."""


def replay(
    owner: torch.nn.Module, key: object, function: Callable[[Tensor], Tensor], batch: Tensor
) -> Tensor:
    """function(batch), recorded anew if the key has changed or the owner's tensors have moved."""
    key = key, [part.data_ptr() for part in (*owner.parameters(), *owner.buffers())]
    if (
        owner not in _graphs
        or _graphs[owner][0] != key
        or len(batch) > len(_graphs[owner][1].input)
    ):
        _graphs.pop(owner, None)  # Free the last graph's memory first.
        _graphs[owner] = key, Graph(function, batch)
    return _graphs[owner][1](batch)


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
