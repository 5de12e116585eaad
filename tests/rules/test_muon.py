"""Muon with its matrix products. The shared tests run it without them, as devices differ there."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import fusedopt
from fusedopt.distributed.owners import share_out
from fusedopt.optim import newton_schulz
from fusedopt.plan import scratch
from tests.support import graphs
from tests.support.bits import assert_same_bits, assert_same_contents, contents
from tests.support.ranks import on_ranks
from tests.support.runs import Run, assert_moved, assert_same_outcome, normal, resume, saved
from tests.support.targets import CPU, Target

#: Wide and tall matrices of repeated shapes, experts, a convolution, and an empty matrix.
SHAPES = [(16, 48), (33, 7), (16, 48), (3, 8, 32), (8, 3, 2, 2), (33, 7), (0, 4), (64, 64)]
QUINTIC = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]
#: Five steps enlarge bf16's rounding errors to this share of an update.
ROUNDING = 0.04


def muon(target=CPU, shapes=SHAPES, storage="fp32", **options):
    return Run(target, "Muon", normal(shapes, 0), storage, **{"lr": 0.1, **options})


def assert_moved_alike(actual, expected, start, share=ROUNDING):
    for own, other, first in zip(actual, expected, start, strict=True):
        own, other = own.detach().cpu().view(first.shape), other.detach().view(first.shape)
        assert (own - other).norm() <= share * (other - first).norm()


@pytest.mark.parametrize("storage", ["fp32", "bf16-master", "bf16-stochastic", "bf16-split-8bit"])
def test_engines_have_the_bits_of_the_reference_on_their_device(engine, storage):
    reference = Target("reference", "reference", engine.device)
    options = dict(storage=storage, max_grad_norm=9.0, skip_nonfinite=True, track_norms=True)
    run, expected = (muon(target, **options) for target in (engine, reference))
    for seed, factor in enumerate((1, math.inf, 1)):
        grads = [factor * grad for grad in normal(SHAPES, 1 + seed)]
        assert_same_outcome(run.step(grads).optimizer, expected.step(grads).optimizer)
    assert_moved(run, normal(SHAPES, 0))


def exact_update(grad, schedule):
    """In float64, on the singular values themselves."""
    left, values, right = torch.linalg.svd(grad.double() / grad.norm(), full_matrices=False)
    for a, b, c in schedule:
        values = a * values + b * values**3 + c * values**5
    return (left * values @ right).float()


@pytest.mark.parametrize("schedule", [QUINTIC, QUINTIC[:2], [*QUINTIC, (2, -1.5, 0.5)]], ids=len)
@pytest.mark.parametrize("gram", [False, True])
@pytest.mark.parametrize("in_bf16", [False, True])
def test_each_matrix_gets_the_polynomial_of_its_singular_values(
    monkeypatch, schedule, gram, in_bf16
):
    monkeypatch.setattr(newton_schulz, "cpu_multiplies_bf16", lambda: in_bf16)
    shapes, options = (
        SHAPES[:6],
        dict(ns_coefficients=schedule, ns_steps=len(schedule), ns_gram=gram),
    )
    grads = normal(shapes, 1)
    grads[3] *= torch.tensor([1e-3, 1, 1e3]).view(3, 1, 1)
    run = Run(CPU, "Muon", [torch.zeros(s) for s in shapes], lr=1, **options).step(grads)
    for param, grad in zip(run.params, grads, strict=True):
        matrices = grad if grad.ndim == 3 else grad.flatten(1)[None]
        rate = max(1, matrices.shape[1] / matrices.shape[2]) ** 0.5
        expected = torch.stack([-rate * exact_update(matrix, schedule) for matrix in matrices])
        assert_moved_alike([param], [expected], [0 * expected], 2 * ROUNDING if in_bf16 else 0.01)


def test_the_gram_iteration_holds_in_fp16_as_on_a_gpu():
    left, _, right = torch.linalg.svd(normal([(32, 128)], 0)[0], full_matrices=False)
    grad = left * torch.logspace(0, -3, 32) @ right
    result = newton_schulz._on_gram((grad / grad.norm()).half()[None], QUINTIC)[0].float()
    assert_moved_alike([result], [exact_update(grad, QUINTIC)], [0 * grad], 2 * ROUNDING)
    assert torch.linalg.matrix_norm(result, 2) < 1.2


TORCHS = [
    {},
    dict(nesterov=False, momentum=0.8, weight_decay=0.0, adjust_lr_fn="original"),
    dict(adjust_lr_fn="match_rms_adamw", ns_steps=3, ns_coefficients=(2, -1.5, 0.5), eps=9.0),
]


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
@pytest.mark.parametrize("options", TORCHS, ids=lambda options: "-".join(options))
def test_follows_torch_and_takes_its_checkpoint(options):
    shapes = [shape for shape in SHAPES if len(shape) == 2 and all(shape)]
    ours, theirs, resumed = (muon(CPU, shapes, **options) for _ in range(3))
    theirs.optimizer = torch.optim.Muon(theirs.params, lr=0.1, **options)
    resume(resumed, saved(theirs.train(range(1, 7))))
    halfway = [param.detach().clone() for param in theirs.params]
    theirs.train(range(7, 13))
    assert_moved_alike(ours.train(range(1, 13)).params, theirs.params, normal(shapes, 0))
    assert_moved_alike(resumed.train(range(7, 13)).params, theirs.params, halfway)
    for run in (ours, resumed):
        own, other = (each.optimizer.state[each.params[0]] for each in (run, theirs))
        torch.testing.assert_close(own["momentum_buffer"], other["momentum_buffer"])


def test_the_other_groups_take_adamw_under_one_clip():
    shapes, adamw = [(8, 8), (9, 4), (5,)], dict(betas=(0.8, 0.9), eps=1e-3)

    def groups(params):
        return [{"params": params[:1]}, {"params": params[1:], "use_muon": False}]

    options = {f"adamw_{key}": value for key, value in adamw.items()}
    run = muon(CPU, shapes, groups=groups, max_grad_norm=1.0, **options).train([1, 2])
    expected = Run(
        CPU, "AdamW", normal(shapes, 0), lr=0.1, weight_decay=0.1, max_grad_norm=1.0, **adamw
    )
    for own, other in zip(run.params[1:], expected.train([1, 2]).params[1:], strict=True):
        assert_same_bits(own, other)
    assert_same_bits(run.optimizer.grad_norm, expected.optimizer.grad_norm)


def test_flatten_makes_three_axes_a_convolution_and_layout_does_not_matter():
    flat = muon(CPU, [(6, 20)]).train([1])
    assert_same_bits(
        muon(CPU, [(6, 4, 5)], flatten=True).train([1]).params[0].flatten(1), flat.params[0]
    )
    run = muon(CPU, [(6, 5, 2, 2)])
    run.params[0].data = run.params[0].data.contiguous(memory_format=torch.channels_last)
    assert_same_bits(run.train([1]).params[0].flatten(1), flat.params[0])


def test_batches_take_turns_in_bounded_scratch_memory(monkeypatch):
    shapes = [(16, 48), (32, 24)] * 20
    whole = muon(CPU, shapes).train([1])
    monkeypatch.setattr(scratch, "MOST_STACKED", 3 * 16 * 48)
    in_turns = muon(CPU, shapes).train([1])
    assert_moved_alike(in_turns.params, whole.params, normal(shapes, 0))
    (layout,) = in_turns.optimizer.step_plan.workspaces.values()
    assert layout.scratch_bytes < 2 * 2 * scratch.MOST_STACKED
    assert repr(whole.optimizer.step_plan).count("transform of 2 stack(s)") == 1


def test_autocast_changes_nothing():
    with torch.autocast("cpu", torch.float16):
        run = muon().train([1])
    assert_same_contents(run.optimizer, muon().train([1]).optimizer)


def test_a_graph_replays_the_products(gpu):
    graphed, eager = (muon(gpu, capturable=True).train([1]) for _ in range(2))
    replay = graphs.capture(graphed.optimizer.step)
    for _ in range(2):
        replay()
        assert_same_contents(graphed.optimizer, eager.train([1]).optimizer)


def test_coefficients_from_numpy_and_yaml():
    expected = muon(ns_coefficients=QUINTIC).train([1]).optimizer
    for given in (np.array(QUINTIC), [list(triple) for triple in QUINTIC]):
        assert_same_contents(muon(ns_coefficients=given).train([1]).optimizer, expected)


@pytest.mark.parametrize(
    ("group", "message"),
    [
        (dict(params=[torch.ones(3)]), "Muon takes matrices.*muon_groups"),
        (dict(ns_coefficients=QUINTIC[:3]), "lists 3 steps, but ns_steps is 5"),
        (dict(ns_coefficients=(1.0, 2.0)), "ns_coefficients must be a sequence of 3"),
        (dict(adjust_lr_fn="rms"), "adjust_lr_fn must be one of"),
        (dict(use_muon=False, betas=(0.9, 0.95)), "adamw_betas"),
        (dict(use_muon=None, eps=1e-10), "adamw_eps"),
        (dict(adamw_lr=0.1), "AdamW takes lr"),
        (dict(use_muon=False, eps=1e-10), "adamw_eps"),
    ],
)
def test_refusals(group, message):
    with pytest.raises(ValueError, match=message):
        fusedopt.Muon([{"params": [torch.ones(3, 3)], **group}])


def test_a_parameter_that_was_flattened_later_is_refused():
    run = muon(CPU, [(4, 4)])
    run.params[0].data = run.params[0].data.flatten()
    with pytest.raises(ValueError, match="the parameters of Muon have been flattened"):
        run.train([1])


def test_muon_groups():
    model = nn.ModuleDict(
        dict(
            words=nn.Embedding(9, 4),
            conv=nn.Conv1d(4, 4, 3, bias=False),
            router=nn.Linear(4, 2, bias=False),
            hidden=nn.Linear(4, 4),
            frozen=nn.Linear(4, 4).requires_grad_(False),
            norm=nn.LayerNorm((2, 2), bias=False),
            head=nn.Linear(4, 9, bias=False),
        )
    )
    model.pos_embed, model.experts = (nn.Parameter(torch.ones(2, 3, 4)) for _ in range(2))
    groups = fusedopt.Muon(fusedopt.muon_groups(model, 0.3, ["router.*"])).param_groups
    keys = "param_names", "use_muon", "flatten", "weight_decay"
    assert [tuple(group[key] for key in keys) for group in groups] == [
        (["experts", "hidden.weight"], True, False, 0.3),
        (["conv.weight"], True, True, 0.3),
        (["pos_embed", "words.weight", "router.weight", "head.weight"], False, False, 0.3),
        (["hidden.bias", "norm.weight"], False, False, 0),
    ]
    with pytest.raises(ValueError, match="no trainable parameter has a name like 'gate'"):
        fusedopt.muon_groups(model, 0.3, "gate")


def test_muon_groups_on_heads_and_parametrised_convolutions():
    def taking_muon(**modules):
        groups = fusedopt.muon_groups(nn.ModuleDict(modules), 0.1)
        return [(n, g.get("flatten")) for g in groups if g["use_muon"] for n, _ in g["params"]]

    layers = nn.Sequential(nn.ModuleDict(dict(fc=nn.Linear(4, 4))))
    hidden = [("layers.0.fc.weight", None)]
    assert taking_muon(layers=layers, head=nn.Identity()) == hidden
    assert taking_muon(layers=layers, head=nn.Linear(4, 4), head_dist=nn.Linear(4, 4)) == hidden
    assert taking_muon(layers=layers, classifier=nn.Sequential(nn.Conv2d(4, 4, 1))) == hidden
    normed = nn.utils.parametrizations.spectral_norm(nn.Conv1d(4, 4, 3))
    before = copy.deepcopy(normed.state_dict())
    assert taking_muon(conv=normed) == [("conv.parametrizations.weight.original", True)]
    assert all(torch.equal(value, before[key]) for key, value in normed.state_dict().items())


def test_switching_to_adamw_in_mid_run_is_refused():
    run = muon().train([1])
    run.optimizer.param_groups[0]["use_muon"] = False
    with pytest.raises(ValueError, match="switched off in mid-run"):
        run.train([2])
    run.optimizer.state.clear()
    run.train([2])


def test_work_is_shared_out_evenly():
    jobs = [(5, 10), (7, 3), (2, 9), (1, 1)]
    counts = share_out(jobs, 4)
    assert list(map(sum, counts)) == [length for length, _ in jobs]
    loads = [
        sum(n * cost for n, (_, cost) in zip(own, jobs, strict=True))
        for own in zip(*counts, strict=True)
    ]
    assert sorted(loads) == [22, 22, 23, 23]


def counted(owner, name, weigh=lambda *_: 1):
    """Patches a function in this process, which the next test on these ranks must not inherit."""
    real, found = getattr(owner, name), []
    patch = pytest.MonkeyPatch()
    patch.setattr(owner, name, lambda *args: (found.append(weigh(*args)), real(*args))[1])
    return patch, found


def on_shards(mesh_shape, placements, shapes):
    mesh = init_device_mesh("cpu", mesh_shape)
    params = [nn.Parameter(distribute_tensor(v, mesh, placements)) for v in normal(shapes, 0)]
    options = dict(max_grad_norm=3.0, skip_nonfinite=True)
    optimizer, whole = fusedopt.Muon(params, lr=0.1, **options), muon(CPU, shapes, **options)
    for seed, factor in enumerate((1, math.inf, 1)):
        grads = [factor * grad for grad in normal(shapes, 1 + seed)]
        for param, grad in zip(params, grads, strict=True):
            param.grad = distribute_tensor(grad, mesh, placements)
        optimizer.step()
        whole.step(grads)
    assert_moved_alike([p.full_tensor() for p in params], whole.params, normal(shapes, 0))


@pytest.mark.parametrize(
    ("mesh_shape", "placements"),
    [
        ((3,), [Shard(0)]),
        ((3,), [Shard(1)]),
        ((2, 2), [Shard(0), Shard(1)]),
        ((2, 2), [Shard(0), Shard(0)]),
        ((2, 2), [Replicate(), Shard(0)]),
    ],
    ids=str,
)
def test_shards_agree_with_one_process(mesh_shape, placements):
    shapes = [(16, 48), (33, 7), (16, 48), (4, 9, 32), (8, 3, 2, 2), (2, 40), (16, 48), (16, 48)]
    on_ranks(math.prod(mesh_shape), on_shards, mesh_shape, placements, shapes)


def under_fsdp2(depth):
    def built():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(16, 16) for _ in range(depth)), nn.Linear(16, 5))

    def step(model):
        optimizer = fusedopt.Muon(fusedopt.muon_groups(model, 0.1), lr=0.1)
        model(normal([(32, 16)], 1)[0]).square().sum().backward()
        optimizer.step()
        return list(contents(optimizer)), list(model.parameters())

    keys, whole = step(built())
    sharded = fully_shard(built(), mesh=init_device_mesh("cpu", (3,)))
    patches, (matrices, exchanges) = zip(
        counted(newton_schulz, "orthogonalize_", lambda stack, *_: len(stack)),
        counted(distributed, "all_to_all_single"),
        strict=True,
    )
    own_keys, params = step(sharded)
    for patch in patches:
        patch.undo()
    assert own_keys == keys
    start = [param.detach() for param in built().parameters()]
    assert_moved_alike([param.full_tensor() for param in params], whole, start)
    return sum(matrices), len(exchanges)


@pytest.mark.parametrize(("depth", "shares"), [(2, [1, 1, 0]), (7, [3, 2, 2])])
def test_under_fsdp2_each_matrix_is_orthogonalised_once(depth, shares):
    assert on_ranks(3, under_fsdp2, depth) == [(share, 2) for share in shares]
