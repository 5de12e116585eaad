"""What interpreted PTX must do. kernels/test_ptx.py runs these checks on the simulated GPU.

`python -m tests.support.ptx.checks sm_90` runs them on a Triton that has no simulated GPU.
"""

import math
import sys

import torch

import fusedopt
from fusedopt.plan.tiles import CHUNK, LANES, TILE_COLUMNS
from tests.support.bits import assert_same_contents
from tests.support.cases import MAIN_STORAGE, SUMMING, TILED, TYPICAL
from tests.support.ptx.machine import Machine
from tests.support.runs import assert_moved, assert_parity, assert_same_outcome, normal, typical
from tests.support.targets import REFERENCE
from tests.support.triton_aot import interpreted_target

CASES = [(name, "bf16-master") for name in ("Adam", "Lamb", "Adan", "LARS")]
CASES += [("AdamW", storage) for storage in MAIN_STORAGE]
CASES += [("AdamP", "fp32"), ("Adafactor", "fp32"), ("MADGRAD", "fp32"), ("SM3", "bf16-stochastic")]
EIGHT_BIT_CASES = [("AdamW", "bf16-stochastic-8bit"), ("Adamax", "fp32-8bit")]
# Their rows hold short blocks.
EIGHT_BIT_CASES += [("AdamW", "bf16-stochastic-8bit", 24), ("AdamP", "fp32-8bit", 24)]
EIGHT_BIT_CASES += [("Lamb", "bf16-master-8bit"), ("AdamP", "fp32-8bit")]
SLAB_CASES = [("Adafactor", "fp32"), ("SM3", "bf16-stochastic"), ("AdamP", "bf16-master")]

#: Name, storage and options; then the fewest bytes an element that must be read, and written.
LEAST_TRAFFIC = [
    ("AdamW", "fp32", {}, 16, 12),
    ("AdamW", "fp32", {"max_grad_norm": 1.0}, 20, 12),
    ("AdamW", "fp32", {"max_grad_norm": 1.0, "track_norms": True}, 20, 12),
    ("Adam", "fp32", {}, 20, 16),
    ("Lamb", "fp32", {}, 28, 12),
    ("Adan", "fp32", {}, 24, 20),
    ("LARS", "fp32", {}, 20, 8),
    ("SM3", "fp32", {}, 12, 8),
    ("Adafactor", "fp32", {}, 24, 8),
    # The weight is read beside its master, to notice writes from outside.
    ("AdamW", "bf16-master", {}, 16, 14),
    ("AdamW", "bf16-master", {"max_grad_norm": 1.0, "skip_nonfinite": True}, 18, 14),
    ("AdamW", "bf16-split", {}, 14, 12),
    ("AdamW", "bf16-stochastic", {}, 8, 6),
    # These count the codes, and not their exponents.
    ("AdamW", "bf16-stochastic-8bit", {}, 6, 4),
    ("AdamW", "bf16-master-8bit", {}, 10, 8),
]


def assert_exact(target, name, storage):
    shapes = [(2, 2, TILE_COLUMNS + 8) if name in TILED else (CHUNK + LANES + 5,), (0,), (3,)]
    values, options = normal(shapes, 0), dict(TYPICAL[name], storage=storage)
    overflow = [*normal(shapes, 3)[:2], torch.tensor([0, math.inf, 0])]
    gradients = [normal(shapes, 1), overflow, normal(shapes, 2)]
    run = assert_parity(
        target, name, values, gradients, max_grad_norm=9, skip_nonfinite=True, **options
    )
    assert_moved(run, values)

    special = torch.tensor(
        [0.0, -0.0, 1e-45, -1e-40, 1e-22, 6e-8, 1, 65520, 3e38, math.inf, math.nan]
    )
    values, grads = special.repeat(len(special)), special.repeat_interleave(len(special))
    assert_parity(
        target, name, [values, special[:7]], [[grads, special[:7]]] * 2, offset=1, **options
    )


def assert_exact_on_slabs(target, name, storage):
    shapes = [(120, 3, 3), (LANES + 9, 2), (1, LANES + 300)]
    values, options = normal(shapes, 0), dict(TYPICAL[name], storage=storage)
    assert_moved(assert_parity(target, name, values, [normal(shapes, 1)], **options), values)


def assert_exact_in_eight_bits(target, name, storage, extra=32):
    # The last block of a sweep has part of a warp, and so has the last tile of a row.
    shapes = [(15, TILE_COLUMNS + extra)]
    values, options = normal(shapes, 0), dict(TYPICAL[name], storage=storage)
    gradients = [[g * (3 * s).exp()] for g, s in (normal(2 * shapes, seed) for seed in (1, 2, 3))]
    if name not in SUMMING:
        gradients[1][0][:3, 5] = torch.tensor([math.nan, -math.inf, 1e30])
    run = assert_parity(target, name, values, gradients, **options)
    assert "exp_avg_codes" in run.optimizer.state[run.params[0]]


def assert_reports_exact(target):
    """The norms of taken and skipped steps, and a spike just after the window has wrapped."""
    options = dict(track_norms=True, max_tensor_grad_norm=2.0, skip_spikes=3.0)
    runs = [typical(t, "AdamW", [(LANES + 5,), (3,)], **options) for t in (target, REFERENCE)]
    for run in runs:
        run.train([1]).optimizer._history.restore(0, [30 + n % 5 for n in range(127)])
    for seed, factor in enumerate((1, 1, 2, math.inf, 1)):
        grads = [factor * grad for grad in normal([(LANES + 5,), (3,)], seed)]
        assert_same_outcome(*(run.step(grads).optimizer for run in runs))
    assert runs[0].optimizer.skipped_steps == 2


class LongSums(fusedopt.Rule):
    """Triton 3.8 vectorises such chains of additions, and must not reorder them as it does so."""

    state = tuple(f"term{i}" for i in range(8))
    scalars = ("total",)

    def update(self, x, o):
        for i, name in enumerate(self.state):
            setattr(x, name, getattr(x, name) + x.grad * 3.1 ** (7 * i % 5))
            x.param += getattr(x, name) * getattr(x, name)
            x.total += (o.lr + i) * (o.lr + 0.3 * i)


def assert_a_users_sums_keep_their_order(target):
    optimizers = []
    for each in (target, REFERENCE):
        param, grad = map(each.parameter, normal([LANES] * 2, 0))
        param.grad = grad.detach()
        optimizers.append(fusedopt.RuleOptimizer([param], LongSums(), 0.1, backend=each.backend))
        optimizers[-1].step()
        assert param.isfinite().all()
    assert_same_contents(*optimizers)


def _finish(target):
    if target.on_gpu:
        torch.cuda.synchronize()


def measure(machine, target, name, storage, options):
    """Bytes by direction and width, for each element of a whole chunk."""
    run = typical(target, name, [(CHUNK // 512, 512)], storage, **options).train([1])
    (param,) = run.params
    tensors = [
        param,
        param.grad,
        *(t for t in run.optimizer.state[param].values() if t.shape == param.shape),
    ]
    _finish(target)
    machine.watched = [(t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors]
    machine.traffic.clear()
    run.optimizer.step()
    _finish(target)
    machine.watched = []
    return {key: count / CHUNK for key, count in machine.traffic.items()}


def assert_least_traffic(machine, target, case, elements=8):
    """An access moves `elements` at a time, or 16 bytes if that is less."""
    *setting, read, written = case
    sizes = {4, 4 if setting[1].startswith("fp32") else 2, 1 if "8bit" in setting[1] else 4}
    widths = {min(16, elements * size) for size in sizes}
    traffic = measure(machine, target, *setting)
    assert {width for _, width in traffic} <= widths, traffic
    for direction, expected in (("ld", read), ("st", written)):
        assert sum(traffic.get((direction, width), 0) for width in widths) == expected, traffic


def main(architecture):
    machine = Machine()
    target = interpreted_target(machine, architecture)
    for case in CASES:
        assert_exact(target, *case)
    for case in SLAB_CASES:
        assert_exact_on_slabs(target, *case)
    for case in EIGHT_BIT_CASES:
        assert_exact_in_eight_bits(target, *case)
    assert_reports_exact(target)
    assert_a_users_sums_keep_their_order(target)
    for case in LEAST_TRAFFIC:
        assert_least_traffic(machine, target, case, elements=4)


if __name__ == "__main__":
    main(*sys.argv[1:])
