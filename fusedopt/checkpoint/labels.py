"""The marks that fusedopt leaves in a saved group. docs/checkpoint-format.md has the format."""

from __future__ import annotations

import re
from collections.abc import Container
from typing import Any

from fusedopt.lang import Rule
from fusedopt.state import plain
from fusedopt.state.types import Group
from fusedopt.step.deferred import DeferredFloat

FORMAT_VERSION = 1

# These keys go into each group, because wrappers save nothing but "state" and "param_groups".
VERSION_KEY = "fusedopt_format"
RULE_KEY = "fusedopt_rule"
#: A group has these options only where they are used, so a checkpoint may well lack them.
ONLY_IF_USED = (
    "max_tensor_grad_norm",
    "transposed",
    "caution",
    "cautious_decay",
    "ema_decay",
    "ema_warmup",
)
#: Every library whose algorithm has one of these options also saves it.
ALWAYS_SAVED = {"betas", "momentum", "momentum_decay", "rho", "final_lr", "wd_ratio", "eps"}


def label(group: Group, rule: Rule, options: Container[str], lead: int = 0) -> Group:
    """A group as it is saved, with values that `torch.load(weights_only=True)` accepts.

    `lead` is how far the group's step count is ahead of the largest count of its parameters. With
    the lead, loading can tell whether someone has edited the group's count. The lead is appended to
    the rule's name, as in "adam+3", because torch.distributed.checkpoint would drop a key that only
    some checkpoints have.
    """
    values = {
        key: plain.of(value)
        if key in options or plain.is_from_config(value) or isinstance(value, DeferredFloat)
        else value
        for key, value in group.items()
    }
    name = f"{rule.name}{lead:+}" if lead else rule.name
    return {**values, VERSION_KEY: FORMAT_VERSION, RULE_KEY: name}


def split_label(label: Any) -> tuple[str, int]:
    """The rule's name and the lead that `label` saved."""
    found = re.fullmatch(r"(.*)([+-]\d+)", str(label))
    return (found[1], int(found[2])) if found else (label, 0)
