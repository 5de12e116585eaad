"""Back ends whose kernels are the GPU compilers' PTX, run by the interpreter on CPU tensors."""

import ctypes
import struct

from fusedopt.backends.native import NativeBackend, import_native
from fusedopt.backends.table import STATUS_BYTES, When
from fusedopt.optim import COMPILED_RULES, compiled_programs
from fusedopt.state.codecs import Encoding
from tests.support.machine_code import cuobjdump
from tests.support.ptx.parser import parse

# As in csrc/cuda/tuning.cuh.
_THREADS, _SLICE_ELEMENTS, _LONG_LINE_BLOCKS, _PATCH_WORDS = 128, 2048, 16, 640
_SLICE_OF_CODES = 8192

_STAGES = {
    stage_id: stage
    for rule in COMPILED_RULES
    for program in compiled_programs(rule)
    for stage_id, stage in zip(program.stage_ids, program.stages, strict=True)
}


class _NvccModule:
    """Stands in for the module fusedopt._cuda, and for its engine."""

    def __init__(self, machine):
        module = import_native("_cuda")
        self.stage_ids = module.engine.stage_ids
        self._kernels, self._machine = parse(cuobjdump("-ptx", module.__file__)), machine
        self.Launches = _Launches

    def find(self, name, stage):
        """`name` may have several words, which all appear in the kernel's mangled name."""
        words = name.split()
        if stage is not None:
            *rule, index, _ = self.stage_ids[stage].split("_")
            struct_name = f"{''.join(map(str.title, rule))}Stage{index}"
            words.append(f"{len(struct_name)}{struct_name}")
        return [key for key in self._kernels if all(word in key for word in words)]

    def launch(self, name, stage, grid, arguments):
        (key,) = self.find(name, stage)
        self._machine.launch(self._kernels[key](), grid, _THREADS, arguments)


class _Launches:
    """Stands in for `Launches` of csrc/core/bindings.h, and for csrc/cuda/launcher.cu."""

    def __init__(self, module):
        self._module, self._launches, self._table_words = module, [], 0

    def _append(self, name, grid, frame, *more, stage=None):
        def arguments(workspace, words, previous, status, found_inf):
            f = frame
            addresses = (workspace + offset for offset in (f.coefficients, f.partials, f.sums))
            status = workspace if f.when == When.ALWAYS else status + STATUS_BYTES * (f.when - 1)
            squares = f.grad_squares and workspace + f.grad_squares
            fields = workspace + f.table, *f[1:9], *addresses, f.positions, squares, status
            return struct.pack("Q4q4i3QqQQQ", *fields, workspace + f.options), *more

        self._launches.append((name, stage, grid, arguments))

    def upload(self, count):
        self._table_words = count

    def _upload(self, workspace, address, previous_address):
        count = self._table_words
        words = (ctypes.c_int64 * count).from_address(address)
        if not previous_address:
            piece = struct.pack("Qq", workspace, count) + bytes(words)
            self._module.launch("upload_kernel", None, [-(-count // _THREADS)], [piece])
            return
        previous = (ctypes.c_int64 * count).from_address(previous_address)
        if changed := [i for i in range(count) if words[i] != previous[i]]:
            indices = changed + [0] * (_PATCH_WORDS - len(changed))
            fields = workspace, len(changed), *indices, *(words[i] for i in indices)
            patch = struct.pack(f"Qi{_PATCH_WORDS}i{_PATCH_WORDS}q", *fields)
            self._module.launch("patch_kernel", None, [-(-len(changed) // _THREADS)], [patch])

    def prologue(self, frame, stage):
        self._append("prologue_kernel", [-(-frame.rows // _THREADS)], frame, stage=stage)

    def sweep(self, frame, stage):
        # A template argument of true is mangled as Lb1E.
        eight_bit = frame.state == Encoding.EIGHT_BIT and bool(self._module.find("Lb1E", stage))
        tiles, chunks = (f"{name}_kernel Lb{eight_bit:d}E" for name in ("tile", "sweep"))
        if self._module.find(tiles, stage):
            self._append(tiles, [-(-frame.chunks * 32 // _THREADS)], frame, stage=stage)
        else:
            length = _SLICE_OF_CODES if eight_bit else _SLICE_ELEMENTS
            sums = _STAGES[self._module.stage_ids[stage]].sums
            slices = 1 if sums else -(-frame.longest_chunk // length)
            count = struct.pack("I", slices)
            self._append(chunks, [frame.chunks * slices], frame, count, stage=stage)

    def slab_pass(self, frame, last_stage, *fields):
        code = struct.pack("q5i4x", *fields)
        self._append("slab_kernel", [frame.chunks], frame, code, stage=last_stage)

    def fold(self, frame, first_sum, count, peaks):
        fold = struct.pack("iiI", first_sum, count, peaks)
        self._append("fold_kernel", [frame.rows, count], frame, fold)

    def fold_lines(self, frame, column, slot, is_peak):
        fold = struct.pack("2i?3x", column, slot, is_peak)
        blocks = max(
            -(-frame.longest_chunk // _THREADS), min(frame.longest_chunk, _LONG_LINE_BLOCKS)
        )
        self._append("fold_lines_kernel", [frame.chunks, blocks], frame, fold)

    def grad_status(self, statistics, positions, skip_nonfinite, controls):
        def arguments(workspace, words, previous, status, found_inf):
            fields = workspace + statistics, positions, found_inf, skip_nonfinite
            return [struct.pack("QqQ?QQ", *fields, workspace + controls, status)]

        self._launches.append(("grad_status_kernel", None, [1], arguments))

    def run(self, workspace, words, previous, status, found_inf):
        if self._table_words:
            self._upload(workspace, words, previous)
        for *kernel, arguments in self._launches:
            self._module.launch(*kernel, arguments(workspace, words, previous, status, found_inf))


class NvccPtxBackend(NativeBackend):
    name = "nvcc-ptx"

    def __init__(self, machine):
        module = _NvccModule(machine)
        super().__init__(module, module)

    def run(self, launches, device, step):
        launches.run(*step.addresses(device))

    def describe(self):
        return "nvcc's PTX, interpreted"


def triton_ptx_backend(machine, architecture, cubins=None):
    """For a process in which Triton is not in its own interpreter. It takes over every launch."""
    from fusedopt.backends.triton.launcher import TritonBackend
    from tests.support.triton_aot import intercept_launches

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

    intercept_launches(architecture, interpret)
    return TritonBackend()
