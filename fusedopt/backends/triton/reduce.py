"""Sums and peaks in the order that docs/numerics.md specifies, as in csrc/cuda/reduce.cuh."""

import triton
import triton.language as tl

from fusedopt.plan import tiles as order

FOLD_LANES = tl.constexpr(order.FOLD_LANES)
LOADS_AT_ONCE = tl.constexpr(8)
TREE_DEPTH = tl.constexpr(order.LANES.bit_length() - 1)


@triton.jit
def combine(IS_PEAK: tl.constexpr, a, b):
    return tl.where((b < a) | (a != a), a, b) if IS_PEAK else a + b


@triton.jit
def across(IS_PEAK: tl.constexpr, lanes):
    if IS_PEAK:
        # As integers, magnitudes keep their order and a NaN is the largest, so it prevails.
        BITS: tl.constexpr = tl.int64 if lanes.dtype == tl.float64 else tl.int32
        result = tl.max(tl.abs(lanes).to(BITS, bitcast=True)).to(lanes.dtype, bitcast=True)
    else:
        # Add neighbours in pairs until one is left. The order of a plain tl.sum would depend on
        # the number of warps.
        for _ in tl.static_range(TREE_DEPTH):
            if lanes.shape[0] > 1:
                lanes = tl.sum(tl.reshape(lanes, (lanes.shape[0] // 2, 2)), 1)
        result = tl.sum(lanes)
    return result


@triton.jit
def add_loaded(IS_PEAK: tl.constexpr, totals, values, stride, index, STEP: tl.constexpr, end):
    """Add the next LOADS_AT_ONCE values in sequence. All their loads start before the first sum."""
    loaded = ()
    for i in tl.static_range(LOADS_AT_ONCE):
        own = index + i * STEP
        loaded = loaded + (tl.load(values + own * stride, own < end, other=0),)
    for i in tl.static_range(LOADS_AT_ONCE):
        # Adding the zero from past the end would be harmless. But without the `where`, Triton 3.8
        # vectorises the chain of additions and reverses it (llvm/llvm-project#203741).
        added = combine(IS_PEAK, totals, loaded[i].to(tl.float64))
        totals = tl.where(index + i * STEP < end, added, totals)
    return totals


@triton.jit
def folded(IS_PEAK: tl.constexpr, values, count):
    lanes = tl.full((FOLD_LANES,), 0, tl.float64)
    start = tl.full((), 0, tl.int64)
    while start < count:
        index = start + tl.arange(0, FOLD_LANES)
        lanes = add_loaded(IS_PEAK, lanes, values, 1, index, FOLD_LANES, count)
        start += LOADS_AT_ONCE * FOLD_LANES
    return across(IS_PEAK, lanes)
