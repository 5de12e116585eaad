"""The ring: three buffers on each GPU, through which tensors in the host's memory pass.

While the GPU works on one buffer, the next is being uploaded and the last is being downloaded, each
on a stream of its own. The host only queues that work. All optimizers on a device share one ring.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedopt import devices

BUFFERS = 3
#: Small tensors share a buffer up to this size, and a large one is cut into pieces of this size. By
#: calculation, the bus needs 4 ms for each, which hides the host's work and keeps the ring's first
#: upload and last download short.
WINDOW_BYTES = 2**26
#: A tensor up to this size is not cut, so that a rule with several passes moves it only once.
LARGEST_WHOLE = 2**28


class Move(NamedTuple):
    """Some bytes of a dense tensor on the host, and where they lie in a buffer."""

    host: Tensor
    start: int
    size: int
    offset: int


class Buffers:
    """A ring's memory. That goes back to torch's allocator when nobody holds this object."""

    #: One row of bytes for each buffer. A larger tensor replaces it when a user needs more room.
    rows: Tensor


class _Visit(NamedTuple):
    buffer: int
    #: For the address of each tensor that was downloaded, the range of its bytes.
    written: dict[int, range]
    has_left: torch.cuda.Event


class Ring:
    def __init__(self, device: torch.device) -> None:
        # The garbage collector may free offloaded state, and so call `finish`, within a visit.
        self.device, self._lock = device, threading.RLock()
        self._up, self._down = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._buffers: Callable[[], Buffers | None] = lambda: None
        self._turns = itertools.cycle(range(BUFFERS))
        #: The last visits, oldest first. They leave in this order, since one stream downloads them.
        self._recent = deque[_Visit](maxlen=BUFFERS)

    def next_buffer(self) -> int:
        return next(self._turns)

    def reserve(self, nbytes: int) -> Buffers:
        """Return the ring's memory, with at least `nbytes` in each buffer."""
        with self._lock:
            buffers = self._buffers() or Buffers()
            self._buffers = weakref.ref(buffers)
            if not hasattr(buffers, "rows") or buffers.rows.shape[1] < nbytes:
                # Powers of two keep a ring from growing again and again.
                size = max(
                    min(1 << (nbytes - 1).bit_length(), LARGEST_WHOLE), -(-nbytes // 512) * 512
                )
                with torch.inference_mode(False):
                    rows = torch.empty(BUFFERS, size, dtype=torch.uint8, device=self.device)
                # The allocator may have handed out memory that the current stream is still using.
                self._up.wait_stream(devices.stream_of(self.device))
                # Every use of a buffer ends on this stream.
                rows.record_stream(self._down)
                buffers.rows = rows
        return buffers

    def visit(
        self,
        rows: Tensor,
        buffer: int,
        uploads: Sequence[Move],
        work: Callable[[], object],
        downloads: Sequence[Move],
    ) -> None:
        """Queue uploads into `rows[buffer]`, then `work` on the current stream, then downloads."""
        memory, current = rows[buffer], devices.stream_of(self.device)
        with self._lock:
            if earlier := self._last_in_the_way(buffer, uploads):
                self._up.wait_event(earlier.has_left)
            with torch.cuda.stream(self._up):
                for move in uploads:
                    _in_buffer(memory, move).copy_(_on_host(move), non_blocking=True)
            current.wait_stream(self._up)
            try:
                work()
                self._down.wait_stream(current)
                with torch.cuda.stream(self._down):
                    for move in downloads:
                        _on_host(move).copy_(_in_buffer(memory, move), non_blocking=True)
            except BaseException:
                # The buffer's next user must still wait for whatever `work` has queued.
                current.synchronize()
                raise
            finally:
                written = {move.host.data_ptr(): _range_of(move) for move in downloads}
                self._recent.append(_Visit(buffer, written, self._down.record_event()))
                unfinished.add(self)

    def _last_in_the_way(self, buffer: int, uploads: Sequence[Move]) -> _Visit | None:
        """The newest visit that still uses this buffer, or has yet to write what is to be read.

        No forgotten visit can be in the way. Of it and the `BUFFERS` visits after it, two have
        shared a buffer, so an upload has waited for it already.
        """
        for visit in reversed(self._recent):
            pairs = (
                (visit.written.get(m.host.data_ptr(), range(0)), _range_of(m)) for m in uploads
            )
            if visit.buffer == buffer or any(
                a.start < b.stop and b.start < a.stop for a, b in pairs
            ):
                return visit
        return None

    def finish(self) -> None:
        last = self._recent[-1]
        last.has_left.synchronize()
        with self._lock:
            # Another thread may have queued more meanwhile.
            if self._recent[-1] is last:
                unfinished.discard(self)


#: The rings whose copies may still be on their way.
unfinished: set[Ring] = set()
_rings: dict[torch.device, Ring] = {}


def ring_of(device: torch.device) -> Ring:
    return _rings.get(device) or _rings.setdefault(device, Ring(device))


def finish_copies() -> None:
    """Wait for all queued copies. The host must do so before it uses an offloaded tensor."""
    for ring in list(unfinished):
        ring.finish()


def _range_of(move: Move) -> range:
    return range(move.start, move.start + move.size)


def _in_buffer(buffer: Tensor, move: Move) -> Tensor:
    return buffer[move.offset : move.offset + move.size]


def _on_host(move: Move) -> Tensor:
    start = int(move.host.storage_offset()) * move.host.element_size() + move.start
    empty = torch.empty(0, dtype=torch.uint8, device="cpu")
    return empty.set_(move.host.untyped_storage(), start, (move.size,), (1,))
