"""Bitwise comparison. Any NaN equals any NaN, and +0 differs from -0."""

import torch

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _plain(tensor):
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def assert_same_bits(actual, expected, what="tensor"):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    actual, expected = _plain(actual), _plain(expected)
    integers = _INTEGERS[actual.element_size()]
    same = (actual.view(integers) == expected.view(integers)) | (actual.isnan() & expected.isnan())
    if not same.all():
        first = tuple((~same).nonzero()[0].tolist())
        raise AssertionError(
            f"{what}: {int((~same).sum())} of {same.numel()} elements differ, first at {first}: "
            f"{actual[first].item()!r} instead of {expected[first].item()!r}"
        )


def parameters_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def contents(optimizer):
    """Copies of every parameter and of all state, by name."""
    found = {}
    for index, param in enumerate(parameters_of(optimizer)):
        for key, value in {"param": param, **optimizer.state.get(param, {})}.items():
            found[f"{key} {index}"] = value.detach().clone()
    return found


def assert_same_contents(actual, expected, when=""):
    """Each side is an optimizer, or its `contents` from earlier."""
    actual, expected = (x if isinstance(x, dict) else contents(x) for x in (actual, expected))
    assert actual.keys() == expected.keys(), when
    for name in expected:
        assert_same_bits(actual[name], expected[name], f"{name} {when}")
