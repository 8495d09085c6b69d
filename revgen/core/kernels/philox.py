"""The random streams of `revgen.core.noise` on a GPU, identical to NumPy's Philox 4x64-10."""

import torch
import triton
import triton.language as tl
from torch import Tensor

COUNTERS_PER_PROGRAM = 128
PER_COUNTER = tl.constexpr(8)
"""Each counter gives four 64-bit words, and each word gives two numbers, its low half first."""


@triton.jit
def as_uniform(word: tl.tensor) -> tl.tensor:
    """Turn a 64-bit word into two floats in (0, 1), from the top 23 bits of each half."""
    halves = tl.join(word.to(tl.uint32), (word >> 32).to(tl.uint32))
    return ((halves >> 9).to(tl.float32) + 0.5) * 1.1920928955078125e-07


@triton.jit(do_not_specialize=["size", "total"])
def uniform_kernel(
    key_at: tl.tensor, v_at: tl.tensor, size: tl.tensor, total: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Write the numbers of BLOCK counters. `key_at` holds the seed and the first stream's index."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    per_row = (size + PER_COUNTER - 1) // PER_COUNTER
    row, counter = place // per_row, place % per_row
    zero = tl.zeros([BLOCK], tl.uint64)
    seed = tl.load(key_at + 0 * row).to(tl.uint64, bitcast=True)
    index = (tl.load(key_at + 1) + row).to(tl.uint64, bitcast=True)
    # NumPy advances its counter before the first draw.
    a, b, c, d = tl.philox_impl((counter + 1).to(tl.uint64), zero, zero, zero, seed, index)
    words = (a, b, c, d)
    for i in tl.static_range(4):
        column = counter[:, None] * PER_COUNTER + 2 * i + tl.arange(0, 2)[None, :]
        inside = (column < size) & (place < total)[:, None]
        tl.store(v_at + row[:, None] * size + column, as_uniform(words[i]), mask=inside)


def uniform(seed: int, indices: range, size: int, device: torch.device | str) -> Tensor:
    """Return the first `size` numbers of each stream, with shape (len(indices), size)."""
    v = torch.empty(len(indices), size, dtype=torch.float32, device=device)
    key = v.new_empty(2, dtype=torch.int64)
    for part, value in zip(key, (int(seed), indices.start), strict=True):
        part.fill_(value - 2**64 * (value >= 2**63))  # A copy from the host would synchronise.
    total = len(indices) * triton.cdiv(size, PER_COUNTER.value)
    with torch.cuda.device_of(v):
        programs = triton.cdiv(total, COUNTERS_PER_PROGRAM)
        uniform_kernel[(programs,)](key, v, size, total, BLOCK=COUNTERS_PER_PROGRAM)
    return v
