"""Sums over all tensors and shared scalars, in users' rules and in Prodigy."""

import copy
import math
import pickle
from dataclasses import dataclass

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import fusedopt
from fusedopt.lang import ALL_TENSORS, ROWS, RuleError, mean, norm, peak, total
from fusedopt.plan import joint, scratch
from tests.support import graphs
from tests.support.bits import assert_same_bits, assert_same_contents, contents
from tests.support.known_answers import PARAMS
from tests.support.ranks import on_ranks, whole
from tests.support.runs import Run, assert_parity, normal, pair, resume, saved, typical
from tests.support.targets import CPU, REFERENCE

SHARED = ("d", "d_max", "d_numerator", "d_denom", "d_hat", "k")


def shared(optimizer, group=0):
    return [float(optimizer.param_groups[group][name]) for name in SHARED]


@dataclass(frozen=True)
class Normalised(fusedopt.Rule):
    """Only matrices take a pass over their rows, so the variants reach each sum at other times."""

    by_rows: bool = False
    shared_scalars = ("travelled",)

    def for_rank(self, rank):
        return Normalised(rank > 1)

    def update(self, x, o):
        if self.by_rows:
            rows = yield total(x.grad * x.grad, ROWS)
            squares = yield total(rows, ALL_TENSORS)
        else:
            squares = yield total(x.grad * x.grad, ALL_TENSORS)
        x.param -= o.lr * x.grad / (squares + x.travelled)
        _, signed = yield norm(x.param), total(x.param, ALL_TENSORS)
        x.travelled += abs(signed)


SHAPES = [(5, 7), (3,), (1100, 2), (0,), (4, 3, 3), ()]


def normalised(target, values, **options):
    return Run(target, "RuleOptimizer", values, rule=Normalised(), lr=100.0, travelled=2, **options)


def test_a_rule_of_your_own_has_its_mathematics():
    run, expected, travelled = normalised(CPU, normal(SHAPES, 0)), normal(SHAPES, 0), 2
    for seed in (1, 2, 3):
        grads = normal(SHAPES, seed)
        squares = sum(grad.square().sum() for grad in grads)
        expected = [
            p - 100 * g / (squares + travelled) for p, g in zip(expected, grads, strict=True)
        ]
        travelled += sum(param.sum() for param in expected).abs().item()
        torch.testing.assert_close(run.step(grads).params, expected)
    assert run.optimizer.param_groups[0]["travelled"] == pytest.approx(travelled)


def test_a_rule_of_your_own_has_the_references_bits(backend):
    run, reference = (normalised(t, normal(SHAPES, 0)).train([1, 2]) for t in (backend, REFERENCE))
    assert_same_contents(run.optimizer, reference.optimizer)
    own, other = (each.optimizer.param_groups[0]["travelled"] for each in (run, reference))
    assert own == other > 2


def test_the_sum_does_not_depend_on_the_order_of_its_terms():
    (terms,) = normal([(1, 1000)], 0)
    terms = terms.double() * torch.logspace(-8, 0, 1000, dtype=torch.float64)
    sums = {joint._sum_in_any_order(terms[:, torch.randperm(1000)]).item() for _ in range(20)}
    assert sums == {joint._sum_in_any_order(terms).item()}
    assert sums.pop() == pytest.approx(math.fsum(terms[0].tolist()), abs=1e-10)


def test_staging_copies_last_beyond_the_sum(monkeypatch):
    monkeypatch.setattr(scratch, "MOST_STAGED", 16)
    run, twin = pair(CPU, "Prodigy", [(5, 7)] * 3)
    for param in run.params:
        param.data = torch.empty(5, 14)[:, ::2].copy_(param)
    assert_same_contents(run.train([1, 2]).optimizer, twin.train([1, 2]).optimizer)
    assert len(run.optimizer.step_plan.batches) == 3


def assigning(value):
    class Wrong(fusedopt.Rule):
        scalars, shared_scalars = ("own",), ("common",)

        def update(self, x, o):
            x.common = value(x, (yield total(x.grad)))

    return Wrong()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda x, own: own, "belongs to all tensors"),
        (lambda x, own: x.step, "belongs to all tensors"),
        (lambda x, own: x.own, "belongs to all tensors"),
        (lambda x, own: x.length(), "belongs to all tensors"),
        (lambda x, own: total(own, ALL_TENSORS), "differs from element to element"),
        (lambda x, own: total(1), "differs from element to element"),
        (lambda x, own: x.length(ALL_TENSORS), "within one tensor"),
        (lambda x, own: mean(x.grad, ALL_TENSORS), "only total and norm"),
        (lambda x, own: peak(x.grad, ALL_TENSORS), "only total and norm"),
    ],
)
def test_what_tensors_could_disagree_on_is_refused(value, message):
    with pytest.raises(RuleError, match=message):
        fusedopt.RuleOptimizer([torch.ones(2)], assigning(value), lr=1.0)


def test_variants_must_yield_the_same_sums():
    class Uneven(Normalised):
        def for_rank(self, rank):
            return Uneven(rank > 1)

        def update(self, x, o):
            for _ in range(1 + self.by_rows):
                x.travelled = yield total(x.grad, ALL_TENSORS)

    with pytest.raises(RuleError, match="must yield the same sums"):
        Run(CPU, "RuleOptimizer", normal(SHAPES[:2], 0), rule=Uneven(), lr=1.0).train([1])


def test_prodigy_has_the_references_bits_while_its_rate_grows(engine):
    grads = [[0.1 * value for value in normal(SHAPES, 1)]] * 4
    grads[2] = [None, *grads[2][1:]]
    options = dict(storage="bf16-master", d0=1e-3, use_bias_correction=True, slice_p=2)
    reference = assert_parity(engine, "Prodigy", normal(SHAPES, 0), grads, **options)
    assert reference.optimizer.param_groups[0]["d"] > 1.2e-3


@pytest.mark.parametrize("storage", ["bf16-master", "bf16-split", "bf16-master-8bit"])
def test_in_bf16_the_rate_grows_as_in_fp32(storage):
    def rate(storage):
        start, bottom = (0.02 * each.bfloat16().float() for each in normal([(64, 64)] * 2, 0))
        run = Run(CPU, "Prodigy", [start.bfloat16().float()], storage)
        for noise in normal([(64, 64)] * 150, 1):
            run.step([run.params[0].detach().float() - bottom + 0.01 * noise])
        return run.optimizer.param_groups[0]["d"]

    assert rate(storage) == pytest.approx(rate("fp32"), rel=0.25)
    assert rate("fp32") > 1e-3


def in_two_groups(**second):
    return lambda params: [{"params": params[:1]}, {"params": params[1:], **second}]


def test_groups_share_one_estimate():
    run, twin = typical(CPU, "Prodigy", groups=in_two_groups()), typical(CPU, "Prodigy")
    assert_same_contents(run.train([1, 1, 1]).optimizer, twin.train([1, 1, 1]).optimizer)
    assert shared(run.optimizer) == shared(run.optimizer, 1) == shared(twin.optimizer)
    with pytest.raises(ValueError, match="only the first may set it"):
        run.optimizer.add_param_group({"params": [torch.ones(2)], "d": 1.0})
    run.optimizer.add_param_group({"params": [torch.ones(2)]})
    assert shared(run.optimizer, 2) == shared(twin.optimizer)
    assert shared(run.train([1]).optimizer, 2) == shared(twin.train([1]).optimizer)


def test_a_group_with_a_rate_of_zero_is_left_alone():
    run = typical(CPU, "Prodigy", groups=in_two_groups(lr=0.0)).train([1, 1, 1])
    alone = typical(CPU, "Prodigy", [(5, 7)]).train([1, 1, 1])
    assert_same_bits(run.params[1], normal([(5, 7), (3,)], 0)[1])
    assert shared(run.optimizer) == pytest.approx(shared(alone.optimizer), rel=1e-12)


@pytest.mark.parametrize(
    "option", [dict(d_coef=2.0), dict(betas=(0.9, 0.99)), dict(d0=0.5)], ids=str
)
def test_groups_that_disagree_on_the_estimate_are_refused(option):
    run = typical(CPU, "Prodigy", groups=in_two_groups(**option))
    before = contents(run.optimizer)
    with pytest.raises(ValueError, match=r"groups have different values of (d_coef|beta2|d0)"):
        run.train([1])
    assert_same_contents(run.optimizer, before)


def test_a_script_may_write_the_estimate(backend):
    run, twin = (typical(target, "Prodigy").train([1]) for target in (backend, REFERENCE))
    for each in (run, twin):
        each.optimizer.param_groups[0].update(d=0.25, d_max=0.25)
    assert_same_contents(run.train([2]).optimizer, twin.train([2]).optimizer)
    assert run.optimizer.param_groups[0]["d"] == 0.25
    run.optimizer.param_groups[0]["d"] = "0.5"
    with pytest.raises(TypeError, match="'d' must be a number"):
        run.train([3])


def test_a_skipped_step_leaves_the_estimate(backend):
    run = typical(backend, "Prodigy", skip_nonfinite=True).train([1, 1])
    before = shared(run.optimizer)
    run.step([math.inf * grad for grad in normal([(5, 7), (3,)], 2)])
    assert shared(run.optimizer) == before
    assert before[-1] == 2


def test_the_estimate_is_saved_as_plain_numbers(backend):
    run, resumed = pair(backend, "Prodigy")
    checkpoint = saved(run.train([1, 1, 1]))
    assert {type(checkpoint["optimizer"]["param_groups"][0][name]) for name in SHARED} == {float}
    assert shared(pickle.loads(pickle.dumps(run.optimizer))) == shared(run.optimizer)
    resume(resumed.train([5]), checkpoint)
    assert_same_contents(run.train([1]).optimizer, resumed.train([1]).optimizer)
    assert shared(run.optimizer) == shared(resumed.optimizer)


def test_a_logged_rate_keeps_its_value_and_waits_only_when_read(gpu):
    run, twin = (typical(target, "Prodigy").train([1]) for target in (gpu, CPU))
    logs = [[], []]
    for each, log in zip((run, twin), logs, strict=True):
        with graphs.no_waiting():
            for _ in range(4):
                each.optimizer.step()
                log.append(each.optimizer.param_groups[0]["d"])
    assert [f"{d * 1.0:.17g}" for d in logs[0]] == [f"{d:.17g}" for d in logs[1]]
    assert logs[0][-1] > logs[0][0]


def test_the_estimate_follows_a_graphs_replays_and_a_load(gpu):
    run, twin = typical(gpu, "Prodigy", capturable=True), typical(CPU, "Prodigy")
    checkpoint, replay = saved(run.train([1])), graphs.capture(run.optimizer.step)
    twin.train([1] * 4)
    for _ in range(2):
        for _ in range(3):
            replay()
        assert shared(run.optimizer) == shared(twin.optimizer)
        assert run.optimizer.state_dict()["param_groups"][0]["d"] == shared(twin.optimizer)[0]
        resume(run, copy.deepcopy(checkpoint))
        assert run.optimizer.param_groups[0]["k"] == 1


def test_the_step_inside_backward_is_refused():
    with (
        pytest.raises(RuntimeError, match=r"joins all tensors.*offload_grads"),
        fusedopt.Prodigy([torch.ones(2)]).step_in_backward(),
    ):
        pass


def descended(is_sharded, options):
    params = [param.double() for param in PARAMS]
    if is_sharded:
        mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
        params = [distribute_tensor(p, mesh, [Shard(p.ndim - 1)]) for p in params[:-1]] + params[
            -1:
        ]
    optimizer = fusedopt.reference.Prodigy(params, **options)
    for seed in [1] * 20:
        for param, grad in zip(params, normal([p.shape for p in params], seed), strict=True):
            placed = hasattr(param, "placements") and (param.device_mesh, param.placements)
            param.grad = distribute_tensor(grad.double(), *placed) if placed else grad.double()
        optimizer.step()
    return [whole(param) for param in params], shared(optimizer)


@pytest.mark.parametrize("options", [{}, dict(slice_p=3)], ids=str)
def test_shards_find_the_estimate_of_the_whole_model(options):
    results = on_ranks(3, descended, True, options)
    assert results[0][1] == results[1][1] == results[2][1]
    torch.testing.assert_close(results[0], descended(False, options), rtol=1e-9, atol=0)
    assert results[0][1][0] > 1e-3


class Counting(fusedopt.Rule):
    shared_scalars = ("found",)

    def update(self, x, o):
        x.found = yield total(x.grad, ALL_TENSORS)


def found_with(gradients, on_sub_mesh):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("all", "own"))
    own = torch.tensor(gradients[distributed.get_rank()])
    own = distribute_tensor(own, mesh["own"], [Replicate()]) if on_sub_mesh else own
    params = [distribute_tensor(torch.full((4,), 25.0), mesh["all"], [Shard(0)]), own]
    for param in params:
        param.grad = param.clone()
    optimizer = fusedopt.RuleOptimizer(params, Counting(), lr=1.0)
    optimizer.step()
    return optimizer.param_groups[0]["found"]


@pytest.mark.parametrize("on_sub_mesh", [False, True])
@pytest.mark.parametrize(
    ("gradients", "expected"),
    [([[3.0], [-5.0]], 98), ([[-3.0, -4.0], [-4.0, -3.0]], 86), ([[-3.0]] * 2, 97)],
)
def test_experts_all_count_and_replicas_count_once(gradients, expected, on_sub_mesh):
    assert on_ranks(2, found_with, gradients, on_sub_mesh) == [expected] * 2


def on_pieces_of_the_model():
    params = [torch.nn.Parameter(torch.ones(4, 4)) for _ in range(2)]
    for kind, options in ((fusedopt.Prodigy, {}), (fusedopt.AdamW, dict(ema_decay=0.9))):
        with pytest.raises(ValueError, match="only some of the parameters"):
            ZeroRedundancyOptimizer(params, kind, **options)
        optimizer = kind(params, **options)
        optimizer.param_groups[0]["params"] = [torch.ones(16)]
        with pytest.raises(ValueError, match="have been flattened"):
            optimizer.step()
    with pytest.raises(ValueError, match="fsdp_in_use"):
        fusedopt.Prodigy(params, fsdp_in_use=True)


def test_one_ranks_pieces_are_refused():
    on_ranks(2, on_pieces_of_the_model)
