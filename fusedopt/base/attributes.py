"""Attributes of an optimizer that stand for options of its groups, which are what a step reads."""

from __future__ import annotations

from typing import Any

from fusedopt.schema import checks
from fusedopt.state import plain
from fusedopt.state.offload import ring
from fusedopt.state.types import Group


class GroupAttribute:
    """Reads the first group's option of the same name. Sets it in all present and later groups."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Any, owner: type) -> Any:
        return self if optimizer is None else optimizer.param_groups[0].get(self._name)

    def __set__(self, optimizer: Any, value: Any) -> None:
        optimizer._schema.options[self._name](self._name, value := plain.of(value))
        for group in (optimizer.defaults, *self._groups_to_set(optimizer.param_groups)):
            group[self._name] = value

    def _groups_to_set(self, groups: list[Group]) -> list[Group]:
        return groups


class GroupSwitch(GroupAttribute):
    """The same for a switch that apex keeps in an attribute of another name, as 0 or 1."""

    def __init__(self, option: str) -> None:
        self._name = option

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = name

    def __set__(self, optimizer: Any, value: Any) -> None:
        checks.switch(self._attribute, value)
        super().__set__(optimizer, bool(value))


class SharedKeyword(GroupAttribute):
    """The same for a keyword that every class takes.

    A subclass may have its own use for the name. So a value that it assigns before it calls the
    constructor stays an ordinary attribute.
    """

    def __get__(self, optimizer: Any, owner: type) -> Any:
        if optimizer is not None and self._name in vars(optimizer):
            return vars(optimizer)[self._name]
        return super().__get__(optimizer, owner)

    def __set__(self, optimizer: Any, value: Any) -> None:
        if "param_groups" in vars(optimizer):
            super().__set__(optimizer, value)
            vars(optimizer).pop(self._name, None)
            optimizer._checkpoints.requests.assigned.add(self._name)
        else:
            vars(optimizer)[self._name] = value


class EmaDecay(SharedKeyword):
    """A schedule that assigns it must not give an average to the groups that do without."""

    def _groups_to_set(self, groups: list[Group]) -> list[Group]:
        return [group for group in groups if group.get(self._name) is not None] or groups


class ArrivedState:
    """`optimizer.state`. Reading it waits until the last step's offloaded state is on the host.

    The optimizer's own work, which holds the lock, does not wait.
    """

    def __get__(self, optimizer: Any, owner: type) -> Any:
        if optimizer is None:
            return self
        own = optimizer.__dict__
        if ring.unfinished and not ("_runner" in own and optimizer._runner.guard.is_held()):
            ring.finish_copies()
        try:
            return own["state"]
        except KeyError:
            raise AttributeError("state") from None

    def __set__(self, optimizer: Any, state: Any) -> None:
        optimizer.__dict__["state"] = state
