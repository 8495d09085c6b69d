"""Runs the chain on batches of noise, and keeps a GPU busy while it does.

On a GPU the whole chain is replayed as a CUDA graph, and each batch is copied to the host while the
next one is computed.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from revgen.core import cuda, graphs
from revgen.images.batches import check_finite
from revgen.images.sampling import Sampling
from revgen.networks.interface import Condition

if TYPE_CHECKING:
    from revgen.images.model import ImageModel

Render = Callable[[Tensor, Condition], Tensor]

_latest: "weakref.WeakKeyDictionary[ImageModel, tuple[object, graphs.Replayed]]"
"""Each model's latest CUDA graph. It is kept here so that models can be copied and pickled."""
_latest = weakref.WeakKeyDictionary()


def draw(
    model: "ImageModel", sampling: Sampling, batches: Iterable[tuple[Tensor, Condition]]
) -> Iterator[Tensor]:
    """Yield images on the CPU for each batch of (z, condition). The first must be the largest."""
    render: Render | None = None

    @torch.inference_mode()
    def start(z: Tensor, condition: Condition) -> Callable[[], Tensor]:
        nonlocal render
        render = render or renderer(model, sampling, condition)
        x = render(z.to(model.like), condition)
        return _start_copy(model.space.images(x), x.isfinite().all())

    started = itertools.starmap(start, batches)
    return (wait() for wait in (_one_ahead(started) if model.device.type == "cuda" else started))


def renderer(model: "ImageModel", sampling: Sampling, condition: Condition) -> Render:
    """Return `sampling.render` for this model, as a CUDA graph where that is possible."""
    # Without the Triton kernel, inverting the cdf waits for the device, so it cannot be recorded.
    if not (graphs.can_record(model.device) and cuda.kernels(model.like)):
        return functools.partial(sampling.render, model)
    key = (
        len(condition.label),
        [x is None for x in condition],
        model.schedule,
        model.defaults,
        sampling,
    )
    if model not in _latest or _latest[model][0] != key:
        owner: Any = weakref.proxy(model)  # The graph must not keep its model alive.
        _latest[model] = (
            key,
            graphs.Replayed(
                lambda z, condition: sampling.render(owner, z, condition),
                "sampling",
                reads=lambda: [*owner.parameters(), *owner.buffers()],
            ),
        )
    return _latest[model][1]


def forget(model: "ImageModel") -> None:
    """Free the memory of the model's CUDA graph."""
    _latest.pop(model, None)


def _start_copy(x: Tensor, is_finite: Tensor) -> Callable[[], Tensor]:
    """Start copying images to the host. The returned function waits for that copy only."""
    images, finite = (y.to("cpu", non_blocking=True) for y in (x, is_finite))
    copied = torch.cuda.current_stream(x.device).record_event() if x.is_cuda else None

    def wait() -> Tensor:
        if copied is not None:
            copied.synchronize()
        check_finite(finite)
        return images.clone()  # Pinned memory is scarce, and inference tensors are read-only.

    return wait


def _one_ahead(items: Iterator[Callable[[], Tensor]]) -> Iterator[Callable[[], Tensor]]:
    """Yield each batch after starting the next, so that the GPU works while the caller does."""
    for item, _ in itertools.pairwise(itertools.chain(items, [None])):
        if item is not None:
            yield item
