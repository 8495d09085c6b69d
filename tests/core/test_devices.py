import functools

import pytest
import torch

from revgen import RevgenError
from revgen.core import cuda
from revgen.core.devices import arithmetic, choose_device
from tests.models import random_model


def test_apples_gpu_is_never_chosen(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_device() == torch.device("cpu")


@pytest.mark.parametrize("device", ["mps", "gpu0", "cuda:99", 3])
def test_an_unusable_device_is_refused(device):
    with pytest.raises(RevgenError, match="Choose cpu"):
        choose_device(device)


def test_float32_overrides_the_callers_autocast_and_tf32_and_restores_them(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(
        functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision)
    )
    matmul.fp32_precision = "tf32"
    with torch.autocast("cpu"), arithmetic(torch.device("cpu"), "float32"):
        assert (torch.eye(2) @ torch.eye(2)).dtype == torch.float32
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_more_images_than_memory_holds_are_refused():
    with pytest.raises(RevgenError, match=r"36,000\.0 GB.*model\.batches"):
        random_model((1, 6, 6)).sample(10**12, batch_size=1)


def test_without_triton_the_torch_inverse_serves(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert cuda._load.__wrapped__(torch.device("cuda")) is None


@pytest.mark.parametrize(
    ("capability", "builds", "works"),
    [
        ((8, 9), "sm_75 sm_80 sm_86 sm_90", True),
        ((9, 0), "sm_80 sm_90a", True),
        ((12, 0), "sm_80 sm_90 compute_90", True),
        ((12, 1), "sm_100 sm_120", True),
        ((6, 1), "sm_75 sm_80 sm_120 compute_120", False),
        ((12, 0), "sm_80 sm_90", False),
        ((9, 0), "gfx90a gfx942", True),
    ],
)
def test_a_gpu_without_kernels_gives_way_to_the_cpu(capability, builds, works, monkeypatch, caplog):
    answers = {"is_available": True, "device_count": 1, "get_device_name": "GTX"}
    answers |= {"get_device_capability": capability, "get_arch_list": builds.split()}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert choose_device().type == ("cuda" if works else "cpu")
    assert ("has no kernels for the GTX" in caplog.text) != works
    if not works:
        with pytest.raises(RevgenError, match=r"no kernels.*choose cpu"):
            choose_device("cuda")
