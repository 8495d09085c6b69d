"""The choice of device and of arithmetic."""

import contextlib
import ctypes
import functools
import platform
import re
from collections.abc import Iterator
from typing import Any

import torch

from revgen.errors import RevgenError

PRECISIONS = ("float32", "bfloat16")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def choose_device(device: str | torch.device | None = None) -> torch.device:
    """The device asked for, or by default a CUDA GPU if there is one and otherwise the CPU.

    Apple's GPU is never used, because it has no float64.
    """
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch(r"cpu|cuda(:\d{1,2})?", str(device)):
        raise RevgenError(f"revgen does not run on the device '{device}'. Choose cpu or cuda.")
    device = torch.device(device)
    if device.type == "cuda":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (device.index or 0) >= count:
            raise RevgenError(f"There is no device {device}: torch finds {count} GPUs. Choose cpu.")
    return device


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Emulation is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu._is_avx512_bf16_supported()) and torch.backends.mkldnn.is_available()


@functools.cache
def reuse_freed_memory() -> None:
    """Have glibc keep up to 512 MB of what is freed, for the rest of the process.

    It would hand each layer's tensors back to the system, and fetching those pages again takes up
    to a quarter of the time of sampling on a CPU.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 2**25)
        mallopt(M_TRIM_THRESHOLD, 2**29)


@contextlib.contextmanager
def arithmetic(device: torch.device, precision: str) -> Iterator[None]:
    """Run networks in bfloat16 or in true float32, whatever the caller's autocast and TF32 are."""
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    switches += [backends.mkldnn.matmul, backends.mkldnn.conv]
    before = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        # A CUDA graph must not record reads of cached casts, which are freed afterwards.
        with torch.autocast(
            device.type, torch.bfloat16, precision == "bfloat16", cache_enabled=False
        ):
            yield
    finally:
        for switch, setting in zip(switches, before, strict=True):
            switch.fp32_precision = setting
