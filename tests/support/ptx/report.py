"""Figures read off AdamW's compiled sweeps, for tuning with no GPU: `make kernel-report`."""

import re

from fusedopt.backends.native import choice, finder, nvrtc
from fusedopt.backends.native.backend import SLICE_ELEMENTS, SLICE_OF_CODES
from fusedopt.backends.native.codegen import kernel_name
from fusedopt.backends.tables.layout import KernelFormat
from fusedopt.cli import programs
from fusedopt.plan.tiles import LANES
from fusedopt.state.formats import Master
from fusedopt.state.number_formats import Encoding
from tests.support.machine_code import disassembled, regular_path
from tests.support.ptx import checks
from tests.support.ptx.machine import Machine
from tests.support.triton_aot import interpreted_target

# Of an sm_90 multiprocessor. Registers are handed out eight a thread at a time.
REGISTERS, THREADS, BLOCKS = 65536, 2048, 32

_FP32, _BF16, _STOCHASTIC = Encoding.FP32, Encoding.BF16, Encoding.BF16_STOCHASTIC
#: By the tests' name for it: a format, the bytes that AdamW reads for an element, and the packs
#: that a thread of the CUDA kernel loads at once (csrc/cuda/tuning.cuh).
FORMATS = {
    "fp32": (choice.FP32, 16, 1),
    "bf16-master": (KernelFormat(_BF16, _BF16, _FP32, Master.COPY), 16, 1),
    "bf16-split": (KernelFormat(_BF16, _BF16, _FP32, Master.SPLIT), 14, 1),
    "bf16-stochastic": (KernelFormat(_STOCHASTIC, _BF16, _STOCHASTIC, Master.NONE), 8, 1),
    "bf16-master-8bit": (KernelFormat(_BF16, _BF16, Encoding.EIGHT_BIT, Master.COPY), 10, 1),
    "bf16-stochastic-8bit": (
        KernelFormat(_STOCHASTIC, _BF16, Encoding.EIGHT_BIT, Master.NONE),
        6,
        2,
    ),
}
PACK = 8


def occupancy(usage, threads, bytes_in_a_block):
    """The cells for a kernel's registers, its occupancy, and the KB that it has in flight."""
    registers = int(re.search(r"REG:(\d+)", usage)[1])
    blocks = min(REGISTERS // (-(-registers // 8) * 8 * threads), THREADS // threads, BLOCKS)
    return registers, f"{blocks * threads / THREADS:.0%}", f"{blocks * bytes_in_a_block / 1024:.0f}"


def cuda_cells(own, read_bytes, packs):
    """A block's set-up is shared out among the elements of its slice."""
    adamw, compiler = programs.by_default()["AdamW"], nvrtc.Nvrtc(90)
    library = finder.compiled(choice.Libraries(adamw, own, "cuda").specialised, compiler, print)
    usage, sass = disassembled(nvrtc.member(library, "code"))[kernel_name(adamw, "elementwise", 0)]
    set_up, turn = regular_path(sass)
    length = SLICE_OF_CODES if own.state == Encoding.EIGHT_BIT else SLICE_ELEMENTS
    instructions = len(turn) / (packs * PACK) + len(set_up) / (length / LANES * PACK)
    return *occupancy(usage, LANES // PACK, packs * LANES * read_bytes), f"{instructions:.1f}"


class SweepMachine(Machine):
    """Keeps the last kernel that has been launched, with its threads and executed instructions."""

    def launch(self, kernel, grid, threads, arguments):
        executed = self.executed
        super().launch(kernel, grid, threads, arguments)
        self.last = kernel, threads, self.executed - executed


def triton_cells(storage, read_bytes):
    machine, cubins = SweepMachine(), {}
    checks.measure(machine, interpreted_target(machine, "sm_90", cubins), "AdamW", storage, {})
    kernel, threads, executed = machine.last
    usage, _ = disassembled(cubins[id(kernel)])["elementwise"]
    return *occupancy(usage, threads, LANES * read_bytes), f"{executed / checks.CHUNK:.0f}"


def main():
    rows = [("CUDA", name, *cuda_cells(*each)) for name, each in FORMATS.items()]
    rows += [("Triton", name, *triton_cells(name, each[1])) for name, each in FORMATS.items()]
    print("| Back end | Storage | Registers | Occupancy | KB in flight | Instructions |")
    print("|---" * 6 + "|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |")


if __name__ == "__main__":
    main()
