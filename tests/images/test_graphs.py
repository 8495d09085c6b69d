"""What a CUDA graph asks of the objective and the sampler, shown without a GPU."""

import contextlib
import gc
import types
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import revgen
from benchmarks.pixels import as_bytes
from revgen.core import compiling, cuda, inverse, noise, normal
from revgen.images import sampler
from revgen.images.sampling import Sampling
from revgen.networks import level
from revgen.networks.interface import Condition
from revgen.training.gradients import Gradients
from revgen.training.optimizer import MuonAdam
from tests.models import levels_apart, random_images, random_model
from tests.replay import graphs_on_the_cpu

CLASSES = ["a", "b"]


class Launches(TorchDispatchMode):
    """Counts operations other than views, and refuses copies from the host."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
        assert not (any(x.is_cpu for x in tensors) and any(x.is_meta for x in tensors)), operation
        self.count += not (operation.is_view or operation is torch.ops.aten._unsafe_view.default)
        return result


@pytest.fixture
def _meta(monkeypatch):
    """The meta device has no values, so reading one fails. It has no autocast or Triton either."""
    monkeypatch.setattr(inverse, "solve", lambda z, *_: torch.empty_like(z))
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)


@pytest.mark.usefixtures("_meta")
@pytest.mark.parametrize("options", [{"exact": True}, {"class_guidance": 1}], ids=str)
@pytest.mark.parametrize("repair", [0, 0.5])
def test_a_sample_reads_no_value_and_copies_nothing_from_the_host(options, repair):
    model = random_model((4, 5, 6), [8], classes=CLASSES, repair=repair).to("meta")
    sampling = Sampling(2, **options)
    z = torch.empty(2, *model.noise_shape(2, sampling.exact), device="meta")
    condition = model.condition("a", 2)._replace(known=z[:, 0], missing=z[:, 0, :1])
    with Launches():
        assert sampling.render(model, z, condition).shape == (2, 4, 5, 6)


@pytest.mark.usefixtures("_meta")
def test_nor_does_an_update(monkeypatch):
    model, average = (
        random_model((3, 5, 6), [16], classes=CLASSES, dropout=0.1, repair=0.5) for _ in range(2)
    )
    fused = []  # This one operation has no form for the meta device.
    monkeypatch.setattr(torch, "_fused_adam_", lambda *_, **options: fused.append(options["lr"]))
    model.to("meta").network.requires_grad_(True)
    optimizer = MuonAdam(model, 0.01, 0.1, average.to("meta"), bfloat16=True)
    images, labels = torch.empty(8, 3, 5, 6, device="meta").byte(), torch.empty(8, device="meta")
    model.loss_inputs(images, None, labels)  # The first call puts the data's scale on the device.
    with Launches() as launches:
        for of_guide in False, True:
            inputs = model.loss_inputs(images, None, labels)
            Gradients(model, of_guide, False, False).loss(*inputs).backward()
        optimizer.step()
    assert launches.count > 1000
    assert fused[0].is_meta
    assert len(optimizer.state) == len(list(model.parameters()))


@pytest.mark.usefixtures("_meta")
def test_a_default_sample_at_32_pixels_takes_at_most_6000_operations(monkeypatch):
    """As on a GPU, where the inverse, a head's mixture and its feedback are one kernel each.

    So are torch's RMS norm and attention there, which the meta device takes apart.
    """
    kernels = pytest.importorskip("revgen.networks.kernels")
    for name in "rms_norm", "scaled_dot_product_attention":
        monkeypatch.setattr(torch.nn.functional, name, lambda h, *_, **__: h.clone())
    monkeypatch.setattr(kernels, "_launch", launch_nothing)
    monkeypatch.setattr(level, "cuda", types.SimpleNamespace(kernels=lambda _: True))
    model = revgen.ImageModel.for_images(random_images(4, (3, 32, 32)), size="base").to("meta")
    v = torch.empty(2, *model.noise_shape(), device="meta")
    with torch.no_grad(), Launches() as launches:
        Sampling().render(model, normal.quantile(v), model.condition(None, 2))
    assert launches.count <= 6000


def launch_nothing(kernel, rows, like, *inputs, **constants):
    inputs = [x.contiguous() for x in inputs]
    return like.new_empty(rows, *like.shape)


def test_the_objective_traces_as_one_graph():
    model = random_model((3, 3, 4), classes=CLASSES, dropout=0.1, repair=0.5).requires_grad_(True)
    inputs = model.loss_inputs(torch.tensor(random_images(8, (3, 3, 4))), None, torch.arange(8) % 2)
    state = torch.get_rng_state()
    assert torch.compile(model, fullgraph=True, backend="eager")(*inputs).equal(model(*inputs))
    assert torch.get_rng_state().equal(state)


def test_blocks_are_compiled_inside_the_context_only():
    layer, h = random_model((1, 8, 8)).network.levels[0].encoder.attention, torch.randn(2, 4, 4, 8)
    graphs = []
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        eager = layer(h)
        assert not graphs
        with compiling.compiling():
            assert layer(h).equal(eager)
        layer(h[:1])
    assert len(graphs) == 1


@pytest.fixture
def _replays(monkeypatch):
    """Samples are replayed on the CPU. One component needs no solver, which would read values."""
    monkeypatch.setattr(sampler, "cuda", types.SimpleNamespace(kernels=lambda _: cuda))
    with graphs_on_the_cpu():
        yield


@pytest.mark.usefixtures("_replays")
def test_one_graph_serves_every_seed_and_each_images_label():
    model = random_model((3, 4, 5), classes=CLASSES, components=1)
    model.network.labels.weight *= 30
    sampling, labels = Sampling(class_guidance=1), torch.tensor([1, 0, 0, 1])
    for _ in range(2):
        model.sample(4, label="a", class_guidance=1)
    z = normal.quantile(noise.uniform(5, range(4), model.noise_shape()))
    (mixed,) = sampler.draw(model, sampling, [(z, Condition(labels))])
    each = [model.sample(4, seed=5, label=name, class_guidance=1) for name in CLASSES]
    assert sampler.renderer(model, sampling, Condition(labels)).replays == 3
    assert levels_apart(*each) > 1
    assert mixed.equal(torch.stack(each)[labels, range(4)])
    assert each[1].equal(as_bytes(sampling.render(model, z, model.condition("b", 4))))


@pytest.mark.usefixtures("_replays")
def test_a_graph_follows_changed_and_moved_weights_and_dies_with_its_model():
    model = random_model((1, 4, 4), components=1)
    before = model.sample(14, batch_size=4)
    assert sampler.renderer(model, Sampling(), model.condition(None, 4)).replays == 1
    model.network.tail_head.bias += 1
    changed = model.sample(14, batch_size=4)
    assert levels_apart(changed, before) > 1
    model.network.tail_head.bias.data = model.network.tail_head.bias - 1
    assert levels_apart(model.sample(14, batch_size=4), before) <= 1
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_a_gpus_next_batch_is_started_before_the_last_is_waited_for():
    started = []
    batches = sampler._one_ahead(started.append(n) or n for n in range(3))
    assert [(n, len(started)) for n in batches] == [(0, 2), (1, 3), (2, 3)]
