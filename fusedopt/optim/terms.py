"""Pieces of mathematics that several rules share."""

from collections.abc import Callable, Generator
from typing import Any

from fusedopt.lang import Options, Parameter, Value, maximum, mean, powi, sqrt, where


def starting_at(initial: Value | float, state: Value, step: Value) -> Value:
    """Return `state`, with `initial` in place of its zeros on the first step.

    All state is created as zeros, so this is how a rule starts from another value. A value that the
    user has filled in is kept.
    """
    return where((step == 1) & (state == 0), initial, state)


def moving_average(average: Value, sample: Value, beta: Value) -> Value:
    """Return the exponential moving average after one more sample, with the decay rate `beta`."""
    gain = 1 - beta
    return beta * average + gain * sample


def moving_square(average: Value, sample: Value, beta: Value) -> Value:
    """Return the exponential moving average of `sample` squared, with the decay rate `beta`.

    It computes `((1 - beta) * sample) * sample`, which can be finite where the square overflows.
    """
    square_gain = 1 - beta
    return beta * average + square_gain * sample * sample


def bias(beta: Value, step: Value) -> Value:
    """Return the bias correction: the divisor for an average of `step` samples that began at 0."""
    return 1 - powi(beta, step)


def root_mean_square(average: Value, correction: Value, eps: Value) -> Value:
    """Return `sqrt(average / correction) + eps`, computed without a division for each element."""
    inverse_root = 1 / sqrt(correction)
    return sqrt(average) * inverse_root + eps


def unless_nan(clipping_factor: Value) -> Value:
    """Return 0 for a NaN factor, which would spread one bad gradient element to every weight."""
    return where(clipping_factor == clipping_factor, clipping_factor, 0)


def add_decay(direction: Value, param: Value, weight_decay: Value) -> Value:
    """Return `direction + weight_decay * param`.

    A decay of 0 returns `direction` itself, because 0 times an infinite weight would be NaN.
    """
    return where(weight_decay, direction + weight_decay * param, direction)


def decayed(x: Parameter, o: Options, decoupled: Value) -> tuple[Value, Value]:
    """Return the gradient and the parameter, with weight decay applied to one of them.

    If `decoupled` is true, the parameter shrinks. Otherwise the gradient gets an L2 term.
    """
    l2 = where(decoupled, 0, o.weight_decay)
    shrink = where(decoupled, 1 - o.lr * o.weight_decay, 1)
    return add_decay(x.grad, x.param, l2), shrink * x.param


def cautious(
    direction: Callable[[], Value], gradient: Callable[[], Value]
) -> Generator[Any, Value, Callable[[], Value]]:
    """Drop the elements of `direction` that oppose `gradient`, and enlarge the rest to make up.

    Call this with `yield from`. The arguments and the result are functions, because a value does
    not outlive the pass that counts the elements.

    Liang et al., "Cautious Optimizers: Improving Training with One Line of Code", arXiv:2411.16085.
    """

    def agrees() -> Value:
        return direction() * gradient() > 0

    share = yield mean(where(agrees(), 1, 0))
    return lambda: where(agrees(), direction(), 0) * (1 / maximum(share, 1e-3))


def decay_unless_opposed(update: Value, param: Value, decay: Value, none: Value | float) -> Value:
    """Return `decay`, or `none` where subtracting `update` moves the weight away from zero.

    Chen et al., "Cautious Weight Decay", arXiv:2510.12402.
    """
    return where(update * param < 0, none, decay)


def factored(value: Value, rows: Value, columns: Value, mean_row: Value) -> Value:
    """Return `value / sqrt(rows * columns / mean_row)`, Adafactor's estimate of a mean square.

    The roots come first, because the product of a row's and a column's average can underflow.
    """
    return value * (1 / sqrt(rows)) * (sqrt(mean_row) / sqrt(columns))


def heavy_ball(x: Parameter, direction: Value, o: Options) -> Value:
    """Update `x.momentum_buffer` as torch's SGD does, and return the direction with momentum."""
    first_step, gain = x.step == 1, 1 - o.dampening
    b = where(first_step, direction, o.momentum * x.momentum_buffer + gain * direction)
    x.momentum_buffer = b
    return where(o.nesterov, direction + o.momentum * b, b)


def rectifier(beta: Value, step: Value) -> tuple[Value, Value]:
    """Return RAdam's effective number of samples in the second moment, and its step factor.

    The factor multiplies `m / sqrt(v)`, and includes the bias correction of `v`. It is defined only
    where the number of samples is above 4.
    """
    correction, longest = bias(beta, step), 2 / (1 - beta) - 1
    length = longest - 2 * step * powi(beta, step) / correction
    variance_ratio = (
        (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
    )
    return length, sqrt(variance_ratio * correction)
