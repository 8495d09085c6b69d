"""The CUDA path: when the Triton kernel is used, and the replay of a function as a CUDA graph."""

import functools
import importlib.util
import warnings
from collections.abc import Callable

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
            with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                self.output = function(self.input)

    def __call__(self, batch: Tensor) -> Tensor:
        """The function's value on a batch no longer than the example."""
        self.input[: len(batch)] = batch
        self.graph.replay()
        return self.output[: len(batch)].clone()  # The next replay overwrites the output.
