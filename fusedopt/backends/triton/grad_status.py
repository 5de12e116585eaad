"""Decides whether a step is skipped: the twin of csrc/core/grad_status.h."""

import triton
import triton.language as tl

from fusedopt.backends.triton.apply import pointer, skip_flag
from fusedopt.backends.triton.kernels import kernel
from fusedopt.backends.triton.reduce import folded
from fusedopt.plan import status as shared

SKIPPED = tl.constexpr(shared.History.SKIPPED.value)
IN_A_ROW = tl.constexpr(shared.History.IN_A_ROW.value)
NORMS_SEEN = tl.constexpr(shared.History.NORMS_SEEN.value)
WINDOW = tl.constexpr(shared.History.WINDOW.value)
SPIKE_WINDOW = tl.constexpr(shared.SPIKE_WINDOW)
LEAST_NORMS = tl.constexpr(shared.LEAST_NORMS)
STATUS_BYTES = tl.constexpr(shared.STATUS_BYTES)


@triton.jit
def note_norm(history, norm, limit, joins):
    """Return whether `norm` is a spike. If `joins` is true, also add the norm to the window."""
    seen = tl.load(history + NORMS_SEEN).to(tl.int64)
    count = tl.minimum(seen, SPIKE_WINDOW)
    zero = tl.full((), 0, tl.float64)
    total, squares, latest, index = zero, zero, zero, seen - count
    while index < seen:
        latest = tl.load(history + WINDOW + index % SPIKE_WINDOW)
        total += latest
        index += 1
    mean, index = total / tl.maximum(count, 1).to(tl.float64), seen - count
    while index < seen:
        distance = tl.load(history + WINDOW + index % SPIKE_WINDOW) - mean
        squares += distance * distance
        index += 1
    bound = mean + limit * tl.sqrt(squares / tl.maximum(count - 1, 1).to(tl.float64))
    most = tl.maximum(bound, 2 * latest)
    entry = tl.where((most > 0) & (norm > most), most, norm)
    # Every thread reads the history, so all must have finished before one of them writes it.
    tl.debug_barrier()
    tl.store(history + WINDOW + seen % SPIKE_WINDOW, entry, joins)
    tl.store(history + NORMS_SEEN, (seen + 1).to(tl.float64), joins)
    return (count >= LEAST_NORMS) & (norm > bound)


@kernel
def grad_status(
    workspace: tl.int64,
    status: tl.int64,
    found_inf: tl.int64,
    statistics_offset: tl.int64,
    param_count: tl.int32,
    controls_offset: tl.int64,
    SKIP_NONFINITE: tl.constexpr,
    READS_FOUND_INF: tl.constexpr,
    SKIPS_SPIKES: tl.constexpr,
):
    """Write both gradient statuses, and update the history. This runs as a single program.

    The statistics have two rows, with a column for each param_index: the sums of squared gradients,
    and a number that is nonzero if the gradient is not finite.
    """
    sums = pointer(workspace + statistics_offset, tl.float64)
    norm = tl.sqrt(folded(False, sums, param_count)).to(tl.float32)
    skip = tl.full((), 0, tl.int1)
    if SKIP_NONFINITE:
        skip |= folded(False, sums + param_count, param_count) != 0
    if READS_FOUND_INF:
        skip |= tl.load(pointer(found_inf, tl.float32)) != 0
    history_address = tl.load(pointer(workspace + controls_offset, tl.int64))
    history = pointer(history_address, tl.float64)
    if SKIPS_SPIKES:
        limit = tl.load(pointer(workspace + controls_offset, tl.float64) + 1)
        skip |= ~(norm < float("inf"))
        skip |= note_norm(history, norm.to(tl.float64), limit, ~skip)
    if history_address != 0:
        skipped, in_a_row = tl.load(history + SKIPPED), tl.load(history + IN_A_ROW)
        tl.debug_barrier()
        tl.store(history + SKIPPED, skipped + skip.to(tl.float64))
        tl.store(history + IN_A_ROW, tl.where(skip, in_a_row + 1, 0))
    for opposite in tl.static_range(2):
        own = status + opposite * STATUS_BYTES
        tl.store(pointer(own, tl.float32), norm)
        tl.store(skip_flag(own), skip.to(tl.int8) ^ opposite)
