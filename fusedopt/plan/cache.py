"""Remembers validated parameters, so that a new plan for any of them is quick to build."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Hashable, Mapping

from fusedopt.backends.interface import Entry
from fusedopt.plan import overlap
from fusedopt.plan.snapshot import Snapshot


class KnownEntries:
    """Parameters that passed validation and share no memory, by signature.

    Any subset of them can be stepped without checking again. That keeps a mixture of experts fast,
    in which a different subset has gradients on each step.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, Entry] = {}
        #: Disjoint ranges of memory in ascending order, each with the signatures that use it.
        self._claims: list[tuple[overlap.Place, overlap.Place, list[Hashable]]] = []

    def find(self, signatures: list[Hashable]) -> list[Entry] | None:
        try:
            return list(map(self._entries.__getitem__, signatures))
        except KeyError:
            return None

    def add(self, entries: Mapping[int, Entry], snapshot: Snapshot, with_state: int) -> None:
        """Add entries that were validated together, and forget older ones that share their memory.

        `entries` are keyed by their index in `snapshot`. `with_state` is the number of the
        optimizer's parameters that have state.
        """
        # No parameter has 32 tensors, so beyond this number, most claims belong to tensors that
        # have since moved. Starting afresh bounds the cache's size.
        if len(self._claims) > 32 * with_state:
            self._entries, self._claims = {}, []
        owned = [
            (tensor, snapshot.signatures[index])
            for index, entry in entries.items()
            for tensor in snapshot.written(index, entry.kind.storage)
        ]
        for start, end, members in overlap.clusters([tensor for tensor, _ in owned]):
            first = bisect.bisect_right(self._claims, start, key=operator.itemgetter(1))
            last = bisect.bisect_left(self._claims, end, key=operator.itemgetter(0))
            for _, _, signatures in self._claims[first:last]:
                for signature in signatures:
                    self._entries.pop(signature, None)
            self._claims[first:last] = [(start, end, [owned[member][1] for member in members])]
        self._entries.update({snapshot.signatures[index]: e for index, e in entries.items()})
