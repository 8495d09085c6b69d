"""The choice of device and of arithmetic."""

import contextlib
import ctypes
import functools
import logging
import math
import os
import platform
import re
from collections.abc import Iterator
from typing import Any

import torch

from revgen.errors import RevgenError

PRECISIONS = ("float32", "bfloat16")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def choose_device(device: str | torch.device | None = None) -> torch.device:
    """The device asked for, or by default a CUDA GPU if torch can use one and otherwise the CPU.

    Apple's GPU is never used, because it has no float64.
    """
    if device is None:
        if torch.cuda.is_available() and (fault := _fault(torch.device("cuda"))):
            logging.getLogger(__name__).warning(f"{fault} Until then, revgen uses the CPU.")
            return torch.device("cpu")
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch(r"cpu|cuda(:\d{1,2})?", str(device)):
        raise RevgenError(f"revgen does not run on the device '{device}'. Choose cpu or cuda.")
    device = torch.device(device)
    if device.type == "cuda":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (device.index or 0) >= count:
            raise RevgenError(f"There is no device {device}: torch finds {count} GPUs. Choose cpu.")
        if fault := _fault(device):
            raise RevgenError(f"{fault} Or choose cpu.")
    return device


def _fault(device: torch.device) -> str | None:
    """A message, if this build of torch has no kernels for the GPU.

    That is read from the build's list, because running a kernel would take memory on the first GPU
    in every process of a run on several.
    """
    major, minor = torch.cuda.get_device_capability(device)
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # Machine code (sm) runs within its major version, and PTX (compute) on any later GPU.
    if not builds or any(
        (int(a), int(b)) <= (major, minor) and (kind == "compute" or int(a) == major)
        for kind, a, b in builds
    ):
        return None
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}, "
        f"of compute capability {major}.{minor}. Install a build for it from pytorch.org."
    )


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Emulation is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu._is_avx512_bf16_supported()) and torch.backends.mkldnn.is_available()


def host_memory() -> float:
    """This machine's memory in bytes, or infinity where the system does not tell."""
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@functools.cache
def reuse_freed_memory() -> None:
    """Have glibc keep up to 512 MB of what is freed, for the rest of the process.

    It would hand each layer's tensors back to the system, and fetching those pages again takes up
    to a quarter of the time of sampling on a CPU. This cannot be undone, so it is for the commands,
    which own their process, and no library function calls it.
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
