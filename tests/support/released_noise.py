"""Gives the reference the random bits of the releases, to compare with what they recorded."""

from fusedopt.backends.reference import noise


def seed_as_released(seed, position):
    """The seed that gives the random bits which the releases gave a parameter at `position`.

    They hashed mix(seed + 1) + position where today's kernels hash mix(seed + 1).
    """
    x = (noise._mix(seed + 1) + position) % 2**32
    x = (x ^ x >> 16) * pow(0xC2B2AE35, -1, 2**32) % 2**32
    x = (x ^ x >> 13 ^ x >> 26) * pow(0x85EBCA6B, -1, 2**32) % 2**32
    return ((x ^ x >> 16) - 1) % 2**32


def hash_as_released(monkeypatch):
    """The releases drew their random bits with another hash, which this gives to the reference."""

    def mix(x):
        x = noise._times(x ^ x >> 16, 0x85EBCA6B)
        x = noise._times(x ^ x >> 13, 0xC2B2AE35)
        return x ^ x >> 16

    def hashed(entry, step, slot):
        return mix(mix(noise._indices(entry)) ^ noise._slot_key(entry, step, slot))

    monkeypatch.setattr(noise, "hashed", hashed)


def round_as_released(optimizer):
    """Step on the reference, and give each parameter a group of its own, with such a seed."""
    optimizer.backend = "reference"
    groups = [{**group, "params": [p]} for group in optimizer.param_groups for p in group["params"]]
    if len(groups) > len(optimizer.param_groups):
        optimizer.param_groups = groups
    for position, group in enumerate(optimizer.param_groups):
        group["rounding_seed"] = seed_as_released(group["rounding_seed"], position)
    return optimizer
