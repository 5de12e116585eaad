"""Figures read off the compiled sweeps, for tuning with no GPU: `make kernel-report`."""

import re
import tempfile
from pathlib import Path

from fusedopt.backends.native import import_native
from fusedopt.backends.table import LANES
from tests.support.cases import TILED
from tests.support.machine_code import cuobjdump, functions
from tests.support.ptx import backends, checks
from tests.support.ptx.machine import Machine

# Of an sm_90 multiprocessor. Registers are handed out eight a thread at a time.
REGISTERS, THREADS, BLOCKS = 65536, 2048, 32

# kPacksInFlight in csrc/cuda/tuning.cuh, and TILES in the Triton sweep.
STATISTICS_PACKS = {"CUDA": 4, "Triton": 2}
PACKS_OF_CODES = {"CUDA": 2, "Triton": 1}


def registers_by_kernel(path, *selection):
    usage = functions(cuobjdump("-res-usage", *selection, path), "Function")
    return {name: int(re.search(r"REG:(\d+)", text)[1]) for name, text in usage.items()}


class SweepMachine(Machine):
    """Keeps the registers, threads and loaded bytes of each sweep."""

    def __init__(self):
        super().__init__()
        self.sweeps = []

    def launch(self, kernel, grid, threads, arguments):
        executed, loaded = self.executed, self.loaded()
        super().launch(kernel, grid, threads, arguments)
        if self.loaded() > loaded:
            self.sweeps.append((kernel, threads, self.loaded() - loaded, self.executed - executed))

    def loaded(self):
        return sum(count for (direction, _), count in self.traffic.items() if direction == "ld")


def rows(engine, machine, target, registers_of):
    for name, storage, options, *_ in checks.LEAST_TRAFFIC:
        if name in TILED:
            continue  # a tile has other threads and rows in flight than are counted here
        machine.sweeps.clear()
        checks.measure(machine, target, name, storage, options)
        # Clipping adds the gradient statistics, and leaves the update as it is.
        tracks = "track_norms" in options
        is_statistics = bool(options) and not tracks
        sweeps = machine.sweeps[:1] if is_statistics else machine.sweeps[tracks:]
        for index, (kernel, threads, loaded, executed) in enumerate(sweeps, 1):
            title = f"{name} {index}" if len(sweeps) > 1 else name + " with norms" * tracks
            title = "statistics" if is_statistics else title
            registers = registers_of(kernel)
            blocks = min(
                REGISTERS // (-(-registers // 8) * 8 * threads), THREADS // threads, BLOCKS
            )
            tiles = STATISTICS_PACKS[engine] if is_statistics else 1
            tiles *= PACKS_OF_CODES[engine] if "8bit" in storage else 1
            in_flight = blocks * tiles * LANES * loaded / checks.CHUNK / 1024
            figures = [registers, f"{blocks * threads / THREADS:.0%}", f"{in_flight:.0f}"]
            print(
                "|",
                " | ".join(map(str, [engine, title, storage, *figures])),
                f"| {executed / checks.CHUNK:.0f} |",
            )


def main():
    print("| Engine | Sweep | Storage | Registers | Occupancy | KB in flight | Instructions |")
    print("|---" * 7 + "|")
    machine = SweepMachine()
    nvcc = registers_by_kernel(import_native("_cuda").__file__, "-arch", "sm_90")
    target = checks.register(backends.NvccPtxBackend(machine))
    rows(
        "CUDA", machine, target, lambda kernel: nvcc[kernel.parameters[0].removesuffix("_param_0")]
    )

    cubins = {}
    target = checks.register(backends.triton_ptx_backend(machine, "sm_90", cubins))

    def triton_registers(kernel):
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(cubins[id(kernel)])
            return registers_by_kernel(file.name)["sweep"]

    rows("Triton", machine, target, triton_registers)


if __name__ == "__main__":
    main()
