"""Runs one case. All contenders take turns on the same parameters, gradients and moments."""

from __future__ import annotations

import statistics
from collections.abc import Iterable

import torch
from torch import Tensor

from benchmarks import footprint, limit
from benchmarks.cases import Case
from benchmarks.contender import Builder, Contender, Failures, Step
from benchmarks.results import Row
from benchmarks.timing import Timing, ratio, take_turns

# Below this many elements a tensor, a step is host time and nothing else.
_HOST_BOUND = 64


def measure(
    case: Case, device: torch.device, builders: Iterable[tuple[str, Builder]], rounds: int
) -> list[Row]:
    """The first builder is the baseline, whose time divides the others'."""
    by_name = dict(builders)
    baseline = next(iter(by_name))
    failures = Failures(device, baseline)
    params = case.parameters(device)
    contenders = _warmed_up(case, params, by_name, failures)
    ours = contenders[baseline].optimizer
    host_bound = case.numel < _HOST_BOUND * len(params)
    # Muon's time goes to its matrix products, and not to moving bytes.
    has_limit = not host_bound and case.condition != "some-grads" and "Muon" not in case.optimizer
    sweeps = limit.sweeps_of(ours) if has_limit else []
    limits = {
        f"limit {i}": s for i, s in enumerate(limit.limits(sweeps, device) if has_limit else [])
    }
    steps = {name: contender.step for name, contender in contenders.items()} | limits

    moments = [value for state in ours.state.values() for value in state.values() if value.ndim]
    groups = [group for each in contenders.values() for group in each.optimizer.param_groups]
    queued = device.type == "cuda" and not host_bound
    timings = take_turns(
        steps, lambda: case.before_step(params, moments, groups), device, rounds, queued, failures
    )
    same_bytes = baseline, "fusedopt triton"
    if limits:
        # Our own step moves these bytes too, and at times does so faster than any bare loop.
        least = min(min(timings[name].working) for name in timings.keys() & {*same_bytes, *limits})
        fastest = min(map(timings.pop, limits), key=lambda own: statistics.median(own.working))
        timings["limit"] = Timing(*([least] * len(each) for each in fastest))

    rows, moved = [], limit.bytes_moved(sweeps)
    for name, timing in timings.items():
        row = timed_row(case, name, timing, timings[baseline])
        if queued:
            row = row._replace(
                device_ms=1e3 * statistics.median(timing.working),
                device_over_ours=ratio(timing.working, timings[baseline].working),
            )
        # Other contenders may move fewer bytes than the baseline, so its limit is not theirs.
        if limits and name in (*same_bytes, "limit"):
            seconds = statistics.median(timing.working)
            row = row._replace(gb_per_s=moved / seconds / 1e9, share_of_limit=least / seconds)
        if name in contenders and (host_bound or device.type == "cuda"):
            row = row._replace(
                host_us_per_tensor=1e6 * statistics.median(timing.host) / len(params)
            )
        with failures.noted(name):
            if name in contenders:
                row = _with_footprint(row, steps[name], params)
                row = row._replace(backend=contenders[name].backend)
            rows.append(row)
    return rows + absent_rows(case, failures)


def timed_row(case: Case, name: str, timing: Timing, baseline: Timing) -> Row:
    lower, median, upper = statistics.quantiles(timing.whole, n=4, method="inclusive")
    return Row(
        case.name,
        name,
        rounds=len(timing.whole),
        median_ms=1e3 * median,
        spread=(upper - lower) / median,
        time_over_ours=ratio(timing.whole, baseline.whole),
    )


def absent_rows(case: Case, failures: Failures) -> list[Row]:
    return [Row(case.name, name, not_run=reason) for name, reason in failures.reasons.items()]


def _warmed_up(
    case: Case, params: list[Tensor], builders: dict[str, Builder], failures: Failures
) -> dict[str, Contender]:
    contenders: dict[str, Contender] = {}
    for name, build in builders.items():
        with failures.noted(name):
            contender = build(case.grouped(params))
            contender.step()
            if contenders:
                _share_moments(next(iter(contenders.values())), contender)
            contenders[name] = contender
    return {name: each for name, each in contenders.items() if name not in failures.reasons}


def _share_moments(ours: Contender, other: Contender) -> None:
    """So that all read the same pages, and so that the large models fit in memory."""
    others = (state for state in other.optimizer.state.values() if isinstance(state, dict))
    for own, theirs in zip(ours.optimizer.state.values(), others, strict=False):
        for key in own.keys() & theirs.keys():
            mine, its = own[key], theirs[key]
            # Some peers' kernels do not check dtypes, and would overrun a narrower tensor.
            if mine.ndim and (mine.shape, mine.dtype) == (its.shape, its.dtype):
                theirs[key] = mine


def _with_footprint(row: Row, step: Step, params: list[Tensor]) -> Row:
    device = params[0].device
    extra_bytes = footprint.whole_peak(step, device)
    return row._replace(
        launches=footprint.launches(step) if device.type == "cuda" else None,
        peak_extra_mb=extra_bytes / 1e6,
        parameters_mb=sum(param.numel() * param.itemsize for param in params) / 1e6,
    )
