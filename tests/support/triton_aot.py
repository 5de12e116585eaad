"""Compiles, for a GPU that is not here, the Triton kernels that real steps would launch.

Run as a program, since the tests' own process has Triton in its interpreter:
python -m tests.support.triton_aot TARGET DIRECTORY [--contract]
"""

import struct
import sys
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from fusedopt.backends import selection
from fusedopt.backends.triton.launcher import TritonBackend
from fusedopt.plan.tiles import LANES
from tests.support.cases import KERNELS, MAIN_STORAGE, TILED, TYPICAL
from tests.support.ptx.parser import parse
from tests.support.runs import Run, normal
from tests.support.targets import Target

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class AbsentDriver:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def intercept_launches(target_name, instead, **overrides):
    """Returns a target whose launches only call `instead(compiled, grid, arguments)`."""
    target, run = TARGETS[target_name], triton.JITFunction.run
    triton.runtime.driver.set_active(AbsentDriver(target))
    torch.version.hip = "6.0" if target.backend == "hip" else None

    def launcher(compiled, grid):
        def launch(*arguments):
            # Triton's own launcher wants a grid of three, and the constants among the arguments.
            assert (len(grid), len(arguments)) == (3, len(compiled.src.signature))
            instead(compiled, grid, arguments)

        return launch

    triton.JITFunction.run = lambda *args, **kwargs: run(*args, **kwargs | overrides)
    CompiledKernel.__getitem__ = launcher
    selection.LOADERS["intercepted"] = lambda device: TritonBackend()
    return Target("intercepted", "intercepted")


def interpreted_target(machine, architecture, cubins=None):
    """A target whose kernels are Triton's PTX, run by `machine` on CPU tensors.

    It takes over every launch in this process. `cubins` gets each kernel's machine code, by id.
    """
    parsed = {}

    def interpret(compiled, grid, arguments):
        if compiled.hash not in parsed:
            (parsed[compiled.hash],) = parse(compiled.asm["ptx"]).values()
        kernel = parsed[compiled.hash]()
        if cubins is not None:
            cubins[id(kernel)] = compiled.asm["cubin"]
        kinds = compiled.src.signature.values()
        numbers = [n for n, kind in zip(arguments, kinds, strict=True) if kind != "constexpr"]
        # Triton adds pointers to scratch memory, which these kernels do not use.
        numbers += [0] * (len(kernel.parameters) - len(numbers))
        threads = 32 * compiled.metadata.num_warps
        machine.launch(kernel, grid, threads, [struct.pack("q", number) for number in numbers])

    return intercept_launches(architecture, interpret)


def main(target_name, directory, contract=False):
    def save(compiled, grid, arguments):
        stem = (
            f"{compiled.name}-{label if 'elementwise' in compiled.name else ''}-{compiled.hash[:8]}"
        )
        for suffix in compiled.asm.keys() & {"llir", "ptx", "cubin", "amdgcn"}:
            code = compiled.asm[suffix]
            Path(directory, f"{stem}.{suffix}").write_bytes(
                code if suffix == "cubin" else code.encode()
            )

    target = intercept_launches(
        target_name, save, **({"enable_fp_fusion": True} if contract else {})
    )
    cases = [(name, "bf16-master", TYPICAL[name]) for name in ("Adam", "Lamb", "Adan", "LARS")]
    cases += [
        ("LARS", "fp32", dict(skip_nonfinite=True)),
        ("FusedNovoGrad", "fp32", dict(norm_type=0)),
    ]
    # The tiles, and each primitive. The other rules differ from these only in their arithmetic.
    cases += [(name, "fp32", TYPICAL[name]) for name in ("AdamP", "Adafactor", "MADGRAD")]
    cases += [("SM3", "bf16-stochastic", TYPICAL["SM3"])]
    cases += [("AdamW", storage, dict(max_grad_norm=1.0)) for storage in MAIN_STORAGE]
    cases += [("AdamW", "bf16-stochastic-8bit", {}), ("AdamP", "bf16-master-8bit", {})]
    if target_name == "sm_90":
        cases += [(name, "fp32", TYPICAL[name]) for name in KERNELS]
    for name, storage, options in cases[:1] if contract else cases:
        label = f"{name}-{storage}"
        shapes = [(2, 3)]
        if name in TILED:
            shapes += [(2, 3, 3), (LANES, 1), (1, LANES)] if target_name == "sm_90" else [(2, 3, 3)]
        shapes = [(64, 64), (512, 8)] if "8bit" in storage else shapes
        run = Run(target, name, normal(shapes, 0), storage, **options)
        run.optimizer.found_inf = torch.zeros(()) if name == "Adan" else None
        run.train([1])


if __name__ == "__main__":
    main(*sys.argv[1:])
