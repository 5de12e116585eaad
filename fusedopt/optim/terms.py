"""Pieces of mathematics that several rules share."""

from fusedopt.lang import Value, powi, sqrt, where


def moving_average(average: Value, sample: Value, beta: Value) -> Value:
    gain = 1 - beta
    return beta * average + gain * sample


def moving_square(average: Value, sample: Value, beta: Value) -> Value:
    """The moving average of `sample` squared. The gain goes in first, to put off overflow."""
    square_gain = 1 - beta
    return beta * average + square_gain * sample * sample


def bias(beta: Value, step: Value) -> Value:
    """The share of a moving average's weight that its samples hold after `step` of them."""
    return 1 - powi(beta, step)


def root_mean_square(average: Value, correction: Value, eps: Value) -> Value:
    """sqrt(average / correction) + eps, with no division per element."""
    inverse_root = 1 / sqrt(correction)
    return sqrt(average) * inverse_root + eps


def add_decay(direction: Value, param: Value, weight_decay: Value) -> Value:
    """direction + weight_decay * param. No decay means none, even for an infinite weight."""
    return where(weight_decay, direction + weight_decay * param, direction)
