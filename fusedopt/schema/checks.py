"""Checks of arguments. Each takes the argument's name, for its message, and its value."""

from __future__ import annotations

import difflib
import functools
import math
import numbers
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fusedopt import devices
from fusedopt.backends.selection import LOADERS
from fusedopt.lang import Rule
from fusedopt.schema.lineage import own_arguments
from fusedopt.state import plain
from fusedopt.state.types import Group, Settings

Check = Callable[[str, Any], None]


def _within(name: str, value: Any, bound: float, wanted: str, least: float = 0) -> None:
    if type(value) not in (float, int) and (
        isinstance(value, bool) or not isinstance(value, numbers.Real)
    ):
        hint = "; YAML reads 1e-3 as a string, so write 1.0e-3" * (
            isinstance(value, str) and "e" in value.lower()
        )
        raise TypeError(f"{name} must be a number, not {value!r}{hint}")
    if not least <= value < bound:
        raise ValueError(f"{name} must be {wanted}, not {value!r}")


def non_negative(name: str, value: Any) -> None:
    _within(name, value, math.inf, "finite and at least 0")


def fraction(name: str, value: Any) -> None:
    _within(name, value, 1, "at least 0 and below 1")


def share(name: str, value: Any) -> None:
    _within(name, value, math.nextafter(1, 2), "from 0 to 1")


def positive(name: str, value: Any) -> None:
    _within(name, value, math.inf, "finite and above 0")
    if value == 0:
        raise ValueError(f"{name} must be finite and above 0, not {value!r}")


def finite(name: str, value: Any) -> None:
    _within(name, value, math.inf, "finite", least=-sys.float_info.max)


def limit(name: str, value: Any) -> None:
    if value is not None and value != math.inf:
        _within(name, value, math.inf, "None or at least 0")


def seed(name: str, value: Any) -> None:
    if type(plain.of(value)) is not int or not 0 <= value < 2**32:
        raise ValueError(f"{name} must be an integer from 0 to 2**32 - 1, not {value!r}")


def count(name: str, value: Any) -> None:
    if type(plain.of(value)) is not int or value < 0:
        raise ValueError(f"{name} must be an integer of at least 0, not {value!r}")


def checked_count(value: Any, name: str) -> int:
    """A step count as an int. Waits for the device if `value` is in its memory."""
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    is_number = isinstance(number, numbers.Real) and not isinstance(number, bool)
    if not (is_number and 0 <= number < 2**53 and number % 1 == 0):
        raise ValueError(f"{name} is {value!r}, but must be a whole number from 0 to 2**53")
    return int(number)


def switch(name: str, value: Any) -> None:
    if isinstance(value, Tensor) or value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def or_tensor(check: Check) -> Check:
    """Also admit a one-element tensor. One on a GPU is not read: that would wait for the GPU."""

    def check_number_or_tensor(name: str, value: Any) -> None:
        # `plain.of` has turned a vector into a tuple of its elements.
        is_vector = isinstance(value, tuple) and any(isinstance(v, Tensor) for v in value)
        if not (is_vector or isinstance(value, Tensor)):
            check(name, value)
        elif is_vector or value.numel() != 1 or not value.is_floating_point():
            raise ValueError(f"a tensor {name} must hold one floating-point number")
        elif devices.is_host(value.device):
            check(name, value.item())

    return check_number_or_tensor


def or_none(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def several(count: int, check: Check) -> Check:
    def check_each(name: str, value: Any) -> None:
        if not isinstance(value, Sequence) or len(value) != count:
            raise ValueError(f"{name} must be a sequence of {count} numbers, not {value!r}")
        for index, item in enumerate(value):
            check(f"{name}[{index}]", item)

    return check_each


def betas(count: int) -> Check:
    return several(count, or_tensor(fraction))


def switches(*names: str) -> dict[str, Check]:
    return dict.fromkeys(names, switch)


#: Of the many optimizers that keep two moments.
MOMENTS = {"betas": betas(2), "eps": non_negative, "weight_decay": non_negative}


#: Of the optimizers that have cautious updates and cautious decay.
CAUTION = switches("caution", "cautious_decay")


def in_use(**options: Any) -> Group:
    """Those of these options that are set, and so go into the groups.

    torch.distributed.checkpoint would look for an unused key in older checkpoints too.
    """
    return {name: v for name, v in options.items() if v is not None and v is not False}


def table(**own: Check) -> dict[str, Check]:
    """The checks of a group's options: those that every optimizer has, and its `own`."""
    common: dict[str, Check] = {"max_grad_norm": limit, "max_tensor_grad_norm": limit}
    common |= {"maximize": switch, "rounding_seed": seed}
    common |= {"ema_decay": or_none(or_tensor(share)), "ema_warmup": switch}
    # A scheduler may take the rate below 0 at its end, so only construction refuses that.
    every = {"lr": finite, **common, **own}
    numeric = (finite, non_negative, positive, fraction)
    return {name: or_tensor(check) if check in numeric else check for name, check in every.items()}


def first_rate(group: Group) -> None:
    or_none(or_tensor(non_negative))("lr", on_host(group.get("lr")))


def rate_as_float(lr: Any) -> float | None:
    """The constructor's `lr` as a number that no scheduler changes. Waits for the GPU."""
    first_rate({"lr": (lr := plain.of(lr))})
    return None if lr is None else float(lr)


def on_host(value: Any) -> Any:
    """`value` with its tensors copied to the CPU, so that checks read them. Waits for the GPU."""
    if isinstance(value, tuple | list):
        return type(value)(map(on_host, value))
    return value.cpu() if isinstance(value, Tensor) else value


def within_cycle(group: Group) -> Group:
    """The group to check, if `OneCycleLR` drives its momentum: past its end, that overshoots."""
    momentum = _first_momentum(group)
    if type(momentum) is not float or not math.isfinite(momentum) or "max_momentum" not in group:
        return group
    momentum = min(max(momentum, 0.0), group["max_momentum"])
    if "betas" in group:
        return group | {"betas": (momentum, *group["betas"][1:])}
    return group | {"momentum": momentum}


def first_momentum_is_one(group: Group) -> bool:
    momentum = _first_momentum(group)
    return type(momentum) is float and momentum == 1


def _first_momentum(group: Group) -> Any:
    betas = group.get("betas")
    return betas[0] if isinstance(betas, Sequence) and betas else group.get("momentum")


def spelling(keys: Iterable[Any], options: Collection[str], optimizer: str) -> None:
    """Users keep their own keys in groups, so only a key that resembles an option is refused."""
    for key in keys:
        _refuse_offloading_by(key)
        if isinstance(key, str) and key not in options and (meant := _meant(key, tuple(options))):
            raise ValueError(
                f"a group of {optimizer} has the key {key!r}, which would have no effect; did you "
                f"mean {meant!r}? Give a key of your own a name that is less like an option's"
            )


def _refuse_offloading_by(key: Any) -> None:
    """These are the spellings of `use_optimizer` and of torchao."""
    if key in ("offload_grads", "offload_gradients"):
        raise TypeError(
            f"{key} is no option: put the backward pass within `with optimizer.offload_grads():`"
        )


def refuse_keyword(keyword: str, kind: type) -> NoReturn:
    _refuse_offloading_by(keyword)
    near = difflib.get_close_matches(
        keyword, sorted(own_arguments(kind).keys() - {keyword}), 1, 0.75
    )
    hint = f"; did you mean {near[0]!r}?" if near else ""
    raise TypeError(f"{kind.__name__} got an unexpected keyword argument {keyword!r}{hint}")


@functools.cache
def _meant(key: str, options: tuple[str, ...]) -> str | None:
    known = (*options, *Settings._fields, "fused")
    if key in known:
        return None
    # A longer key is mostly a setting about an option, such as "weight_decay_mult".
    word, candidates = key.lower(), [name for name in known if abs(len(name) - len(key)) <= 2]
    swapped = [name for name in candidates if sorted(name) == sorted(word)]
    return next(iter(swapped + difflib.get_close_matches(word, candidates, 1, 0.8)), None)


def named_dtype(value: Any) -> Any:
    """A configuration file can only spell a dtype as a string. Any other value passes through."""
    name = value.removeprefix("torch.") if isinstance(value, str) else None
    return getattr(torch, name) if name in ("float32", "bfloat16") else value


def settings(given: Settings) -> None:
    if given.backend not in ("auto", *LOADERS):
        raise ValueError(f"backend must be one of {['auto', *LOADERS]}, not {given.backend!r}")
    if given.master_weights not in (True, False, "split"):
        raise ValueError(
            f"master_weights must be True, False or 'split', not {given.master_weights!r}"
        )
    if given.state_dtype not in (torch.float32, torch.bfloat16, "8bit"):
        raise ValueError(
            "state_dtype must be torch.float32, torch.bfloat16 or '8bit', "
            f"not {given.state_dtype!r}"
        )
    or_none(switch)("stochastic_rounding", given.stochastic_rounding)
    for name in ("skip_nonfinite", "capturable", "track_norms", "offload_state"):
        switch(name, getattr(given, name))
    if given.skip_spikes is True:
        raise TypeError("skip_spikes is a number of standard deviations, such as 6.0, or None")
    or_none(non_negative)("skip_spikes", given.skip_spikes or None)


def warn_of_idle_rounding(given: Settings) -> None:
    if given.stochastic_rounding and given.master_weights:
        warnings.warn(
            "stochastic_rounding has no effect on weights that have masters; "
            "pass master_weights=False with it",
            stacklevel=4,
        )


def warn_unless_narrowable(rule: Rule, optimizer: str) -> None:
    matrix_rule = rule.for_rank(2)
    if matrix_rule.state and not matrix_rule.narrowable:
        warnings.warn(
            f'state_dtype="8bit" has no effect here: {optimizer} with these options keeps all '
            f"its state ({', '.join(matrix_rule.state)}) in fp32",
            stacklevel=3,
        )
