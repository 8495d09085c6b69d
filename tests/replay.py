"""A stand-in for a CUDA graph on the CPU.

It notes torch's operations once, and runs them again on the same memory. As on a GPU, no Python
runs in a replay, so a number or a branch that was frozen in the recording gives a wrong result.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from revgen.core import graphs

aten = torch.ops.aten


def waits(operation, arguments):
    """Whether the host would need a value from the device."""
    if operation is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operation.tags}
    )


def is_view(operation, arguments, result):
    """In inference mode, `reshape` and `to` are marked as views even where they copy."""
    if not operation.is_view:
        return False
    memory = [x.untyped_storage().data_ptr() for x in (arguments[0], tree_leaves(result)[0])]
    return memory[0] == memory[1]


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if waits(operation, args):
            raise RuntimeError(f"{operation} would wait for the device")
        result = operation(*args, **(kwargs or {}))
        if not (is_view(operation, args, result) or torch.Tag.inplace_view in operation.tags):
            outputs = [] if operation._schema.is_mutable else tree_leaves(result)
            self.calls.append((operation, args, kwargs or {}, outputs))
        return result

    def play(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operation, args, kwargs, outputs in self.calls:
                results = tree_leaves(operation(*args, **kwargs))
                for output, result in zip(outputs, results, strict=False):
                    if isinstance(output, torch.Tensor):
                        output.data.copy_(result)


def record(function, device):
    """In place of `graphs.record`."""
    with Tape() as tape:
        output = function()

    def replay():
        tape.play()
        return output

    return replay


@contextlib.contextmanager
def graphs_on_the_cpu():
    with mock.patch.multiple(graphs, can_record=lambda device: True, record=record):
        yield
