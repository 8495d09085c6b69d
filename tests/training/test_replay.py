"""Updates that are recorded and replayed, with a stand-in for the CUDA graph."""

import traceback

import pytest
import torch
from functorch.compile import make_boxed_func
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode

import revgen
from revgen.core import graphs
from revgen.core.compiling import compiling
from revgen.training.gradients import Gradients
from tests.models import random_images, random_model
from tests.replay import graphs_on_the_cpu, record, waits
from tests.training.replays import DATA, assert_same, compare_as_rank, fit, poison_batch
from tests.training.runs import before_step, quick_processes, same, stopped_run, train


@pytest.fixture(autouse=True)
def _stand_in():
    with graphs_on_the_cpu():
        yield


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "bf16-mixed"},
        {"accumulate_grad_batches": 2, "val_check_interval": 6, "limit_val_batches": 1},
        {"gradient_clip_val": 0.01},
    ],
    ids=str,
)
def test_replays_equal_eager_updates_bit_for_bit(options):
    """The rate, the noise, the batch and its labels differ in every one of them."""
    steps = 12 if options else 24
    replayed, eager = (fit(replay, steps, **options) for replay in (True, False))
    assert min(replayed.replays) >= steps - 4
    assert_same(replayed, eager)


def test_a_replay_skips_an_update_that_is_not_finite(monkeypatch, caplog):
    poison_batch(monkeypatch, 7)
    replayed = fit(True, steps=10)
    assert "Skipped 1 of the steps up to 10" in caplog.text
    assert replayed.states[5].ne(replayed.states[4]).any()
    assert replayed.states[6].equal(replayed.states[5])
    poison_batch(monkeypatch, 7)
    assert_same(replayed, fit(False, steps=10))


def test_two_ranks_replay_what_ddp_computes():
    context, port = quick_processes(), find_free_network_port()
    ranks = [context.Process(target=compare_as_rank, args=(r, port), daemon=True) for r in (0, 1)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(300)
        assert rank.exitcode == 0
    first, second = (torch.load(f"rank{rank}.pt") for rank in range(2))
    assert first.equal(second)


def test_a_replayed_run_resumes_bit_for_bit():
    options = {"data": DATA, "max_steps": 9, "widths": [16], "dropout": 0.2, "previews": 0}
    stopped_run(4, **options)
    assert same(revgen.train(DATA, resume="run"), train(**options, replay=False, out="whole"))


def test_ten_skips_in_a_row_end_a_replayed_run(monkeypatch):
    poison_batch(monkeypatch, *range(5, 99))
    with pytest.raises(revgen.RevgenError, match="diverged at step 20"):
        fit(True)


def test_an_ordinary_step_of_a_run_reads_no_value():
    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.append(waits(operation, args) and "".join(traceback.format_stack(limit=9)))
            return operation(*args, **(kwargs or {}))

    seen, reads = [], Reads()
    watch = [before_step(10, lambda *_: reads.__enter__())]
    watch.append(before_step(19, lambda *_: reads.__exit__(None, None, None)))
    train(DATA, max_steps=20, previews=0, callbacks=watch)
    assert len(seen) > 1000
    assert not next(filter(None, seen), None)


def test_a_network_that_waits_for_the_device_trains_eagerly(monkeypatch, caplog):
    forward = revgen.ImageModel.forward
    monkeypatch.setattr(
        revgen.ImageModel,
        "forward",
        lambda model, x, *rest: forward(model, x + 0 * x.sum().item(), *rest),
    )
    replayed = fit(True, steps=5)
    assert "gradient cannot be used, so that goes on eagerly" in caplog.text
    assert "would wait for the device" in caplog.text
    assert_same(replayed, fit(False, steps=5))


def test_a_replay_that_disagrees_is_dropped_and_leaves_no_trace(monkeypatch, caplog):
    """Each of these recordings ignores its inputs, as if they had been frozen in it."""

    def frozen(function, device):
        output = function()
        return lambda: output

    monkeypatch.setattr(graphs, "record", frozen)
    replayed = fit(True, steps=5)
    assert caplog.text.count("its first replay disagreed") == 2
    assert replayed.replays == (0, 0)
    assert_same(replayed, fit(False, steps=5))


def test_a_compiler_that_fails_leaves_the_plain_graph(monkeypatch, caplog):
    def broken(*_, **__):
        raise RuntimeError("no C compiler")

    def warm_up_and_record(function, device):
        function()  # Nothing is compiled under the stand-in's tape.
        return record(function, device)

    monkeypatch.setattr(graphs, "record", warm_up_and_record)
    with torch.compiler.set_stance(force_backend=broken):
        replayed = fit(True, steps=6, compile_blocks=True)
    assert "goes on without compiling, and more slowly" in caplog.text
    assert replayed.replays == (3, 2)


@pytest.mark.parametrize(
    ("limits", "compiles"),
    [({"minutes": 3}, False), ({"minutes": 30}, True), ({"minutes": 30, "max_steps": 99}, False)],
)
def test_only_long_runs_compile(limits, compiles):
    seen = []
    spy = before_step(0, lambda _, module: seen.append(module.gradients.compute.compiles))
    stopped_run(1, callbacks=[spy], previews=0, model_size="tiny", **limits)
    assert seen == [compiles]


def test_a_batch_of_another_size_is_computed_eagerly():
    loader = torch.utils.data.DataLoader(DATA, batch_size=30)  # The fourth has 10 images.
    replayed, eager = (fit(replay, steps=6, data=loader) for replay in (True, False))
    assert replayed.replays == (3, 2)
    assert_same(replayed, eager)


def test_a_recording_that_runs_out_of_memory_leaves_the_eager_update(monkeypatch):
    def greedy(function, device):
        function()
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(graphs, "record", greedy)
    assert_same(fit(True, steps=4), fit(False, steps=4))


def test_compiled_blocks_give_the_eager_gradient():
    model = random_model((3, 6, 2), dropout=0.1).unfreeze()
    inputs = model.loss_inputs(torch.tensor(random_images(8, (3, 6, 2))), None)
    compute, traced = Gradients(model, of_guide=False, records=False).compute, []
    backend = aot_autograd(
        fw_compiler=lambda graph, _: traced.append(graph) or make_boxed_func(graph)
    )
    with torch.compiler.set_stance(force_backend=backend), compiling():
        compiled, count = compute(*inputs), len(traced)
        compute(*inputs)
    assert 5 < count == len(traced)
    torch.testing.assert_close(compiled, compute(*inputs))
