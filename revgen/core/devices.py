"""Choosing the device and the floating-point precision, and managing host memory."""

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

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def choose_device(device: str | torch.device | None = None) -> torch.device:
    """Validate the requested device. The default is a CUDA GPU if one is usable, or else the CPU.

    Apple's GPU (MPS) is never used, because it has no float64.
    """
    if device is None:
        if torch.cuda.is_available() and (problem := _incompatibility(torch.device("cuda"))):
            logging.getLogger(__name__).warning(f"{problem} Until then, revgen uses the CPU.")
            return torch.device("cpu")
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch(r"cpu|cuda(:\d{1,2})?", str(device)):
        raise RevgenError(f"revgen does not run on the device '{device}'. Choose cpu or cuda.")
    device = torch.device(device)
    if device.type == "cuda":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (device.index or 0) >= count:
            raise RevgenError(f"There is no device {device}: torch finds {count} GPUs. Choose cpu.")
        if problem := _incompatibility(device):
            raise RevgenError(f"{problem} Or choose cpu.")
    return device


def _incompatibility(device: torch.device) -> str | None:
    """Return a message if this build of torch has no kernels for the GPU, or else None.

    This reads the build's list of architectures. Launching a test kernel instead would allocate
    memory on the first GPU in every process of a multi-GPU run.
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
    """Whether the hardware supports bfloat16 natively. Emulating it is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu._is_avx512_bf16_supported()) and torch.backends.mkldnn.is_available()


def host_memory() -> float:
    """Return this machine's RAM in bytes, or infinity if the system does not report it."""
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@functools.cache
def reuse_freed_memory() -> None:
    """Tell glibc to keep up to 512 MB of freed memory for reuse, for the rest of the process.

    By default it returns each layer's tensors to the operating system, and faulting those pages in
    again takes up to a quarter of the sampling time on a CPU. The setting cannot be undone, so only
    the commands, which own their process, call this. Library functions never do.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 2**25)
        mallopt(M_TRIM_THRESHOLD, 2**29)


@contextlib.contextmanager
def arithmetic(device: torch.device, precision: str) -> Iterator[None]:
    """Run networks in bfloat16 or in true float32, overriding the caller's autocast and TF32."""
    backends: Any = torch.backends
    settings = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    settings += [backends.mkldnn.matmul, backends.mkldnn.conv]
    before = [backend.fp32_precision for backend in settings]
    try:
        for backend in settings:
            backend.fp32_precision = "ieee"
        # Autocast's cache is off, or a CUDA graph would read cached weights after they are freed.
        with torch.autocast(
            device.type, torch.bfloat16, precision == "bfloat16", cache_enabled=False
        ):
            yield
    finally:
        for backend, setting in zip(settings, before, strict=True):
            backend.fp32_precision = setting
