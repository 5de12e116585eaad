"""Tells which clipping and direction a script has asked for, so that no checkpoint overrules it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from fusedopt.schema.lineage import own_arguments
from fusedopt.state.types import Group

_REQUESTABLE = ("max_grad_norm", "max_tensor_grad_norm", "maximize")


class Requests:
    """A value is a request unless it is the class's default, or an earlier load has brought it.

    Numbers are compared by identity, so a limit that the script spells out counts even if it equals
    the default. Config files pass None or False for what they leave unset, so where that is the
    default, it counts only if the script assigns it to the optimizer's attribute.
    """

    def __init__(self, kind: type) -> None:
        self._defaults = _defaults_of(kind)
        self._loaded: list[Group] = []
        self.assigned: set[str] = set()

    def in_groups(self, groups: Sequence[Group]) -> list[Group]:
        loaded = [*self._loaded, *[{}] * len(groups)]
        return [
            {
                name: group[name]
                for name, default in self._defaults.items()
                if name in group
                and (name in self.assigned or group[name] is not earlier.get(name, default))
            }
            for group, earlier in zip(groups, loaded, strict=False)
        ]

    def note_load(self, groups: Sequence[Group], requested: Sequence[Group]) -> None:
        self._loaded = [
            {name: group[name] for name in self._defaults if name in group and name not in own}
            for group, own in zip(groups, requested, strict=True)
        ]


@functools.cache
def _defaults_of(kind: type) -> dict[str, Any]:
    arguments = own_arguments(kind)
    return {name: arguments[name].default for name in _REQUESTABLE}
