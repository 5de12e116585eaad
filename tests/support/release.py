"""The runs whose results are recorded in tests/data/release, and the program that recorded them.

This file uses only fusedopt's public names, so that it runs against any commit. To record a new
release, run it with that release installed, and give it a new folder:
python -m tests.support.release FOLDER
"""

import hashlib
import importlib
import inspect
import json
import math
import pickle
import pkgutil
import sys
from pathlib import Path

import torch
from torch.distributed import checkpoint

import fusedopt
from tests.support.cases import MAIN_STORAGE, OPTIONS, STORAGE, TILED, TYPICAL, required

#: More than one chunk, more than one tile, a stack of large matrices, and the smallest tensors.
SHAPES = [(8192 + 1100,), (70, 300), (2, 65, 258), (3,), (), (0,)]
#: Tall and flat matrices, with more than one chunk of lines; and stacks of small matrices.
THIN_SHAPES = {
    "single": [(8192 + 1100, 1), (8192 + 9, 3), (1100, 16), (1, 8192 + 1100), (520 * 64, 2)],
    "stacked": [(1100, 1, 1), (130, 2, 3, 3), (1100, 2, 2)],
}
SAVED_SHAPES = [(5, 7), (3,)]
#: Also saved by torch.distributed.checkpoint, which takes over a kilobyte for each option.
DISTRIBUTED = ["AdamW", "FusedAdam", "Lamb", "Adafactor", "AdamWScheduleFree"]

PUBLIC_MODULES = ["fusedopt", "fusedopt.reference", "fusedopt.lang"] + [
    f"fusedopt.compat.{name}"
    for name in ("apex", "deepspeed", "launch", "lmflow", "megatron", "neox", "transformers")
]


def values(shape, seed):
    """Numbers between -2 and 2 from an integer hash, because torch's generator may change."""
    x = torch.arange(math.prod(shape)) + 1_000_003 * seed + 17
    for _ in range(3):
        x = (x ^ x >> 13) * 1_540_483_477 % 2**31
    return (x.double() / 2**29 - 2).float().view(shape)


def build(name, storage, options, shapes, **keywords):
    """An optimizer with two groups, the second of which has a rounding seed of its own."""
    dtype, _, stored = STORAGE[storage]
    params = [torch.nn.Parameter(values(s, 100 + i).to(dtype)) for i, s in enumerate(shapes)]
    groups = [{"params": params[:1]}, {"params": params[1:], "rounding_seed": 3}]
    return pkgutil.resolve_name(f"fusedopt.{name}")(groups, **options | stored | keywords)


def parameters(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, storage, steps):
    """The second parameter has no gradient in step 2."""
    for step in steps:
        for i, param in enumerate(parameters(optimizer)):
            param.grad = torch.empty_like(param)
            param.grad.data = values(param.shape, 10 * step + i).to(STORAGE[storage][1])
        if step == 2:
            parameters(optimizer)[1].grad = None
        optimizer.step()
    return optimizer


def digest(optimizer):
    """A hash of the bits of every parameter, of all state, and of the gradients' norm."""
    found = hashlib.sha256()
    for param in parameters(optimizer):
        assert param.isfinite().all()
        for key, value in sorted({"param": param, **optimizer.state[param]}.items()):
            # The mean of an empty tensor is a NaN, and the contract does not say which.
            value = value.nan_to_num(nan=12345.0)
            found.update(f"{key} {value.dtype} {list(value.shape)}".encode())
            found.update(value.detach().flatten().view(torch.uint8).numpy().tobytes())
    if optimizer.grad_norm is not None:
        found.update(optimizer.grad_norm.numpy().tobytes())
    return found.hexdigest()[:16]


def arguments(thing):
    """The name, kind and default of each argument. None for what is no function or class."""
    if not (inspect.isfunction(thing) or inspect.isclass(thing)):
        return None
    found = inspect.signature(thing.__init__ if inspect.isclass(thing) else thing).parameters
    return [f"{p.name} {p.kind.name} {p.default!r}".split(" at 0x")[0] for p in found.values()]


def public_names(module_name):
    module = importlib.import_module(module_name)
    own = [n for n, v in vars(module).items() if getattr(v, "__module__", "") == module_name]
    found = {}
    for name in getattr(module, "__all__", [n for n in own if not n.startswith("_")]):
        thing = getattr(module, name)
        found[name] = arguments(thing)
        for base in thing.__mro__ if inspect.isclass(thing) else ():
            if base.__module__.startswith("fusedopt"):
                members = (m for m in vars(base) if not m.startswith("_"))
                found |= {f"{name}.{m}": arguments(getattr(thing, m)) for m in members}
    return found


def _record_bits():
    cases = [(name, "fp32", required(name) | options) for name, options in OPTIONS]
    cases += [
        (name, storage, {**TYPICAL[name], "max_grad_norm": 50.0})
        for name in TYPICAL
        for storage in (STORAGE if name in ("AdamW", "Lamb") else MAIN_STORAGE)
    ]
    cases.append(("OnebitAdam", "bf16-master", {"freeze_step": 2}))
    # JSON has no dtypes. The storage's own keywords already ask for masters.
    cases = [(*c[:2], {k: v for k, v in c[2].items() if "dtype" not in k}) for c in cases]
    return [[*case, digest(train(build(*case, SHAPES), case[1], [1, 2, 3]))] for case in cases]


def thin_digest(name, shapes, backend):
    optimizer = build(name, "fp32", TYPICAL[name], THIN_SHAPES[shapes], backend=backend)
    return digest(train(optimizer, "fp32", [1, 2, 3]))


def _record_thin_bits(folder):
    rows = [
        [n, shapes, thin_digest(n, shapes, "reference")] for n in TILED for shapes in THIN_SHAPES
    ]
    (folder / "thin-bits.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _record_checkpoints(folder):
    cases = [(name, "bf16-master") for name in TYPICAL]
    cases += [("AdamW", storage) for storage in MAIN_STORAGE if storage != "bf16-master"]
    cases += [("reference.AdamW", "fp32"), ("OnebitAdam", "fp32")]
    saved, distributed = {}, {}
    for name, storage in cases:
        optimizer = train(build(name, storage, TYPICAL.get(name, {}), SAVED_SHAPES), storage, [1])
        optimizer.zero_grad(set_to_none=True)
        before = {"weights": parameters(optimizer), "optimizer": optimizer.state_dict()}
        before, pickled = pickle.loads(pickle.dumps(before)), pickle.dumps(optimizer)
        after = digest(train(optimizer, storage, [3, 4]))
        saved[f"{name} {storage}"] = {**before, "pickled": pickled, "two steps later": after}
        if name in DISTRIBUTED:
            distributed[f"{name} {storage}"] = before["optimizer"]
    torch.save(saved, folder / "checkpoints.pt", pickle_protocol=4)
    checkpoint.save(distributed, checkpoint_id=folder / "distributed", no_dist=True)


def record(folder):
    folder.mkdir()
    names = {module: public_names(module) for module in PUBLIC_MODULES}
    lines = [json.dumps([m, n, a]) for m, found in names.items() for n, a in sorted(found.items())]
    (folder / "names.jsonl").write_text("\n".join(lines) + "\n")
    (folder / "bits.jsonl").write_text("".join(json.dumps(row) + "\n" for row in _record_bits()))
    _record_thin_bits(folder)
    _record_checkpoints(folder)
    print(f"recorded from {fusedopt.__file__}")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
