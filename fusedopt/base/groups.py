"""Checks an optimizer's groups when they are added, and again whenever one has changed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fusedopt.backends import selection
from fusedopt.base.shared_rate import RateCopy
from fusedopt.distributed import flattening
from fusedopt.lang import Rule
from fusedopt.plan.options import OptionTable
from fusedopt.schema import checks
from fusedopt.state import plain
from fusedopt.state.types import ATTRIBUTE_SETTINGS, Group
from fusedopt.step import graphs

if TYPE_CHECKING:
    from fusedopt.base.optimizer import FusedOptimizer

NOT_DIFFERENTIABLE = "differentiable=True is not supported: autograd cannot see a kernel"
_IN_TWO_GROUPS = "some parameters appear in more than one parameter group"


class Groups:
    """What an optimizer knows of its groups, beside `param_groups`, which a script may edit.

    The methods take the optimizer, because a reference to it would delay freeing its state.
    """

    def __init__(self) -> None:
        self.rate_copies: list[RateCopy] = []
        #: The keys that have come with a checkpoint or a pickle, which must load however spelt.
        self.stored_keys: set[Any] = set()
        self._layout = flattening.Layout()
        self._is_constructing = False
        #: By a parameter's id, the index of its group and its own index there, as they last were.
        self._places: dict[int, tuple[int, int]] = {}
        #: The ids of the groups that were added since the constructor or the last step.
        self._added: set[int] = set()

    @contextlib.contextmanager
    def constructing(self, optimizer: FusedOptimizer) -> Iterator[None]:
        """The block adds the constructor's groups."""
        self._is_constructing = True
        yield
        self._is_constructing = False
        if self._layout.partitioner:
            optimizer._read_options()

    def add(self, optimizer: FusedOptimizer, group: Group, torchs: Callable[[Group], None]) -> None:
        """`torchs` is torch's `add_param_group`, which fills in the defaults."""
        self._check_new(optimizer, group)
        # torch compares a new group with every earlier one, which takes quadratic time over
        # thousands of groups. So torch sees only the first, and `_places` stands in for the rest.
        groups = optimizer.param_groups
        optimizer.param_groups = groups[:1]
        try:
            torchs(group)
        finally:
            optimizer.param_groups = groups
        params = group["params"]
        # After unpickling, nothing has listed the places yet.
        if not self._places or not self._places.keys().isdisjoint(map(id, params)):
            self._list_places(groups)
            if not self._places.keys().isdisjoint(map(id, params)):
                raise ValueError(_IN_TWO_GROUPS)
        _check_devices(optimizer.backend, params)
        optimizer._schema.check_params(group, len(groups))

        self._places.update({id(param): (len(groups), i) for i, param in enumerate(params)})
        if not self._is_constructing:
            self._added.add(id(group))
        self._layout.add(params)
        # torch takes this setting for each group, but a CUDA graph captures the whole step.
        optimizer.capturable = optimizer.capturable or bool(group.get("capturable"))
        if isinstance(lr := group["lr"], Tensor) and any(other["lr"] is lr for other in groups):
            with torch.inference_mode(False):
                group["lr"] = lr.detach().clone()
        groups.append(group)
        move_learning_rates(optimizer, [group])
        if isinstance(lr, Tensor) and group["lr"] is not lr:
            self.rate_copies.append(RateCopy.of(lr, group["lr"]))

    def read(self, optimizer: FusedOptimizer, group: Group) -> tuple[Rule, dict[str, Any]]:
        """Check a group for a step. Return its rule, and its options as the rule reads them."""
        schema = optimizer._schema
        if self._added:
            self._check_added(optimizer.param_groups)
        self._check_keys(optimizer, group)
        # At a beta of exactly 1, a step would divide by zero.
        is_one = checks.first_momentum_is_one(group)
        schema.check_options(group if is_one else checks.within_cycle(group))
        schema.check_state(group, optimizer.state)
        move_learning_rates(optimizer, [group])
        return schema.rule_of(group), schema.values_of(group)

    def group_of(self, param: Tensor, groups: Sequence[Group], caller: str) -> Group:
        # The user may have edited the groups since the places were listed.
        with contextlib.suppress(LookupError, TypeError):
            index, offset = self._places[id(param)]
            if groups[index]["params"][offset] is param:
                return groups[index]
        self._list_places(groups)
        if id(param) not in self._places:
            raise ValueError(f"{caller}: this optimizer does not hold that parameter")
        return groups[self._places[id(param)][0]]

    def check_whole_model(self, optimizer: FusedOptimizer, options: OptionTable) -> None:
        """Raise if the step would take one rank's share for the whole model."""
        name, skips = (
            type(optimizer).__name__,
            bool(optimizer.skip_nonfinite or optimizer.skip_spikes),
        )
        if self._layout.partitioner and (skips or options.clips_jointly or options.reads_grad_norm):
            self._layout.refuse_partition(name)
        if self._layout.partitioner and (options.joins_tensors or options.averages):
            self._layout.refuse_partial_model(name)
        if options.needs_norms or options.averages or (skips and flattening.has_several_ranks()):
            self._layout.refuse_flat_pieces(name, optimizer.param_groups)

    def _list_places(self, groups: Sequence[Group]) -> None:
        listed = [(p, (i, j)) for i, g in enumerate(groups) for j, p in enumerate(g["params"])]
        self._places = {id(param): place for param, place in reversed(listed)}

    def _check_added(self, groups: Sequence[Group]) -> None:
        """`add` cannot see a parameter that a script has put into another group's list by hand."""
        self._list_places(groups)
        for index, group in enumerate(groups):
            own = group["params"] if id(group) in self._added else ()
            if any(self._places[id(param)][0] != index for param in own):
                raise ValueError(_IN_TWO_GROUPS)
        self._added.clear()

    def _check_new(self, optimizer: FusedOptimizer, group: Group) -> None:
        if not isinstance(group, dict):
            raise TypeError(f"param_group must be a dict, not {type(group).__name__}")
        # A lazy filter may read `param_groups`, which is incomplete while torch adds the group.
        if isinstance(params := group.get("params"), Iterator):
            group["params"] = list(params)
        self._check_keys(optimizer, group)
        if "lr" not in optimizer.defaults and "lr" not in group:
            raise ValueError("lr is required, in the constructor or in every group")
        optimizer._schema.check_new(options := {**optimizer.defaults, **group})
        if self._is_constructing:
            checks.first_rate(group)
        first = optimizer.param_groups[0] if optimizer.param_groups else {}
        for name in first.keys() & optimizer._schema.rule_of(options).shared_scalars:
            value = group.setdefault(name, first[name])
            if value is not first[name] and value != first[name]:
                raise ValueError(f"all groups share {name!r}, so only the first may set it")
        shared = optimizer._settings()
        if (settings := shared.of_group(group)) != shared:
            checks.warn_of_idle_rounding(settings)
        if settings.state_dtype == "8bit":
            rule = optimizer._schema.own_rule(options)
            checks.warn_unless_narrowable(rule, type(optimizer).__name__)

    def _check_keys(self, optimizer: FusedOptimizer, group: Group) -> None:
        """Make the group plain, and check those of its keys that are no options."""
        schema, kind = optimizer._schema, type(optimizer).__name__
        schema.rename_keys(group, optimizer.defaults)
        schema.make_plain(group)
        for name in ("fused", "capturable", "differentiable"):
            checks.or_none(checks.switch)(name, group.get(name))
        if group.get("differentiable"):
            raise ValueError(NOT_DIFFERENTIABLE)
        for name in (group.keys() & ATTRIBUTE_SETTINGS) - {"capturable"}:
            if name in schema.group_settings:
                group[name] = checks.named_dtype(plain.of(group[name]))
                checks.settings(optimizer._settings()._replace(**{name: group[name]}))
            elif group[name] != getattr(optimizer, name):
                raise ValueError(f"{name} is set for the whole optimizer, not for a group")
        schema.check_keys(group, optimizer)
        lacking = dict.fromkeys(
            checks.CAUTION.keys() - schema.options.keys() - self.stored_keys, False
        )
        for name, fixed in (lacking | schema.unoffered(optimizer.defaults)).items():
            if group.get(name, fixed) != fixed:
                raise ValueError(
                    f"{kind} has no option {name}, so a group cannot set it to "
                    f"{group[name]!r}. Delete the key, or use a class that has this option"
                )
        checks.spelling(group.keys() - self.stored_keys, schema.options, kind)


def move_learning_rates(optimizer: FusedOptimizer, groups: Sequence[Group]) -> None:
    """Under `capturable`, put what a CUDA graph must follow into the GPU's memory."""
    for group in groups if optimizer.capturable else ():
        graphs.move_learning_rate(group)
        # A history that was created during a capture would be reset by every replay.
        optimizer._history.prepare_for_capture(group["lr"])


def _check_devices(backend: str, params: Sequence[Tensor]) -> None:
    """Refuse now a back end that the first step would refuse."""
    for device in {param.device for param in params} if backend != "auto" else ():
        # A model may still be on its way to a GPU. If not, the first step raises.
        if device.type != "meta" and not (device.type == "cpu" and torch.cuda.is_available()):
            selection.select(backend, device)
