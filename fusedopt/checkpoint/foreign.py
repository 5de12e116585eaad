"""Guesses whether another library's checkpoint comes from the algorithm that is to continue it.

Such a checkpoint does not name its optimizer, so only its options and its state keys can tell.
"""

from __future__ import annotations

from fusedopt.checkpoint.labels import ALWAYS_SAVED
from fusedopt.schema import Schema
from fusedopt.state.blocks import keys_of
from fusedopt.state.formats import MASTER_KEYS
from fusedopt.state.types import Group, State

_NAMES = """
    RMS acc_delta accumulator_0 accumulator_1 accumulator_2 accumulator_3 accumulator_4 adam_norm
    exp_avg exp_avg2 exp_avg_diff exp_avg_fast exp_avg_slow exp_avg_sq exp_avg_sq_col exp_avg_sq_row
    exp_avg_var exp_inf grad_avg grad_sum_sq hessian lr_max max_exp_avg_sq max_exp_avg_var momentum
    momentum_buffer mu_product neg_pre_grad s scheduled_lr square_avg sum trust_ratio weight_norm
    weight_sum x0 z exp_avg_res_col exp_avg_res_row p0 second_momentum_buffer
"""
#: The state keys of well-known algorithms. One that the loading rule does not have shows another
#: algorithm, and is an error. Any other key may be a wrapper's, and gets only a warning.
STATE_KEYS = frozenset(
    [*MASTER_KEYS.values(), *(key for name in _NAMES.split() for key in (name, *keys_of(name)))]
)


def signs_of_another_algorithm(
    saved: Group, own: Group, schema: Schema, has_state: bool
) -> list[str]:
    """Describes the optimizer that saved a group, in each way in which it is not this one."""
    # A user may strip the options from a checkpoint in order to keep the present ones.
    if saved.keys() <= {"params", "param_names", "lr", "step"}:
        return []
    upstream = schema.upstream
    present = [key for key in upstream.foreign_options if key in saved and key not in own]
    if sign := upstream.betrayed_by(saved):
        present.insert(0, sign)
    if not has_state:
        # The checkpoint has no state keys to identify its algorithm, so its options must do that.
        present += sorted(ALWAYS_SAVED.intersection(saved) - own.keys())
    needed = ALWAYS_SAVED.intersection(schema.options, own)
    absent = sorted(needed.difference(saved, upstream.unsaved_options))
    return [
        *(f"an optimizer with the option {key}" for key in present),
        *(f"an optimizer without the option {key}" for key in absent),
    ]


def hint(state: State) -> str:
    """The end of the message for a state that cannot be loaded."""
    is_bitsandbytes = any("state1" in str(key) or "__bnb" in str(key) for key in state)
    return "; fusedopt.compat.bitsandbytes reads that library's checkpoints" * is_bitsandbytes
