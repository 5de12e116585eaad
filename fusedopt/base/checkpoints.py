"""An optimizer's `state_dict` and `load_state_dict`, in terms of fusedopt/checkpoint."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from fusedopt._torch import run_load_post_hooks, run_load_pre_hooks
from fusedopt.base.groups import move_learning_rates
from fusedopt.checkpoint import loading, saving, sharded, transfer
from fusedopt.checkpoint.requests import Requests
from fusedopt.state.offload import ring
from fusedopt.state.types import Group, States

if TYPE_CHECKING:
    from fusedopt.base.optimizer import FusedOptimizer


class Checkpoints:
    """What an optimizer remembers of its last save and its last load."""

    def __init__(self, kind: type) -> None:
        self.requests, self.adoption = Requests(kind), transfer.Adoption()
        #: The list of groups that `save` returned last.
        self._saved_groups: list[Group] | None = None

    def save(
        self, optimizer: FusedOptimizer, torchs: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        """`torchs` is torch's `state_dict`. The user's hooks see the completed groups."""
        sharded.extend_torch()
        runner = optimizer._runner

        def complete(_: Any, saved: dict[str, Any]) -> None:
            groups = self._saved_groups = saved["param_groups"]
            saving.complete(groups, optimizer, optimizer._schema, optimizer._settings(), runner)

        with runner.guard.lock:
            runner.guard.check()
            ring.finish_copies()
            with optimizer.register_state_dict_post_hook(complete, prepend=True):
                return torchs()

    def load(self, optimizer: FusedOptimizer, state_dict: dict[str, Any]) -> None:
        """torch's own loader is not used, because it casts the state to each parameter's dtype."""
        runner, captures = optimizer._runner, optimizer._runner.captures
        assert captures
        with runner.guard.lock:
            ring.finish_copies()
            saved = run_load_pre_hooks(optimizer, dict(state_dict))
            loading.check_containers(saved)
            spare = transfer.spare_tensors(saved["state"])
            groups, settings = optimizer.param_groups, optimizer._settings()
            requested = self.requests.in_groups(groups)
            groups_alone = not captures.options and self._has_present_state(saved, optimizer.state)
            into = loading.Destination(
                groups, optimizer.defaults, optimizer._schema, settings, requested, groups_alone
            )
            loaded = loading.read(saved, into)
            captures.check_loadable(loaded.groups)
            moved = transfer.Transfer(
                loaded.entries, optimizer.state, spare, bool(captures.options)
            )
            for warning in loaded.warnings():
                warnings.warn(warning, stacklevel=5)
            with runner.guard.writing("loading a checkpoint"):
                self.adoption = moved.commit(self.adoption)
                state: States = defaultdict(dict, loaded.others | moved.states)
                optimizer.__setstate__({"state": state, "param_groups": loaded.groups})
                groups = optimizer.param_groups
                self.requests.note_load(groups, requested)
                captures.take_loaded(groups)
                if captures.options:
                    # A replay runs no Python, so the scalars must be back on the device now.
                    runner.shared.read(groups)
                    runner.shared.show(groups, follows_replays=True)
                move_learning_rates(optimizer, groups)
                if runner.counts:
                    runner.counts.restore(groups, loaded.unedited_counts, settings)
                optimizer._history.restore(loaded.skipped_steps, loaded.window)
            run_load_post_hooks(optimizer)

    def _has_present_state(self, saved: Mapping[str, Any], present: States) -> bool:
        """Whether `saved` has the optimizer's own state dicts, beside groups from elsewhere."""
        # torch.distributed.checkpoint also hands back the present state, but under names.
        indexed = (state for key, state in saved["state"].items() if type(key) is int)
        is_present = not set(map(id, present.values())).isdisjoint(map(id, indexed))
        return is_present and saved.get("param_groups") is not self._saved_groups
