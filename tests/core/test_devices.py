import functools

import pytest
import torch

from revgen import RevgenError
from revgen.core import cuda
from revgen.core.devices import arithmetic, choose_device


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


def test_without_triton_the_torch_inverse_serves(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert cuda._kernel.__wrapped__(torch.device("cuda")) is None
