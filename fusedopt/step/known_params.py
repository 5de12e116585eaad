"""Remembers validated parameters, so that a new plan for any of them is quick to build."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from fusedopt.plan.backend import Entry
from fusedopt.state.types import States
from fusedopt.step.inputs import Snapshot


class KnownEntries:
    """Parameters that passed validation, by signature.

    Any subset of them can be stepped without validating again, unless two share memory. That keeps
    a mixture of experts fast, in which a different subset has gradients on each step.

    Only a parameter's latest signature counts. A parameter that is cast to fp16 and back has its
    old signature, but its master must be converted again.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, Entry] = {}
        #: The key of each parameter in `_entries`, by the parameter's id.
        self._latest: dict[int, Hashable] = {}
        #: This changes whenever an entry is forgotten, which outdates the plans that were built so
        #: far.
        self.version = 0

    def find(self, snapshot: Snapshot) -> list[Entry] | None:
        """The entries of all parameters in `snapshot`, or None if they must be validated."""
        try:
            entries = list(map(self._entries.__getitem__, snapshot.signatures))
        except KeyError:
            return None
        stepped = enumerate(entry.kind.storage for entry in entries)
        return None if snapshot.collide(stepped) else entries

    def add(self, entries: Mapping[int, Entry], snapshot: Snapshot, states: States) -> None:
        """`entries` are keyed by their index in `snapshot`. Their state must be in `states`."""
        # With over twice as many entries as states, most are of parameters that have left.
        if len(self._latest) > 2 * len(states):
            self._entries, self._latest, self.version = {}, {}, self.version + 1
        for index, entry in entries.items():
            key, signature = id(snapshot.params[index]), snapshot.signatures[index]
            if (earlier := self._latest.get(key, signature)) != signature:
                self.version += 1
                self._entries.pop(earlier, None)
            self._latest[key], self._entries[signature] = signature, entry
