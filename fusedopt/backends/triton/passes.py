"""Prints a pass as Triton source: for each instruction, one call of a function in slabs.py."""

from __future__ import annotations

from collections.abc import Iterable

from fusedopt.backends.tables.kernels import SlabPass
from fusedopt.backends.tables.layout import Opcode, Per
from fusedopt.backends.tables.passes import Instruction
from fusedopt.backends.tables.printer import indent
from fusedopt.lang.program import Program, Slot

_CALLS = {
    Opcode.LOAD: "{target} = slabs.load(slab, {per}, {operand})",
    Opcode.STORE: "slabs.store(slab, {per}, {source}, {operand})",
    Opcode.GATHER: "{target} = slabs.gather(slab, {operand})",
    Opcode.SPREAD: "{target} = slabs.spread(slab, {per}, {source})",
    Opcode.REDUCE: "{target} = slabs.reduce(slab, {per}, {source}, {is_peak})",
    Opcode.ACCUMULATE: "{target} = slabs.accumulate(slab, {per}, {target}, {source}, {is_peak})",
}


def line_sums(op: SlabPass) -> list[int]:
    """The buffers with the running totals of sums over lines, which last from slab to slab."""
    return [each.targets[0] for each in op.code.body if each.opcode is Opcode.ACCUMULATE]


def pass_source(op: SlabPass) -> str:
    """Source of `body` and `tail`, which need `triton`, `tl`, `slabs` and each stage's function."""
    pairs = zip((*op.code.body, *op.code.tail), op.instructions, strict=True)
    lines = [_call(op.program, instruction, encoded.operand) for instruction, encoded in pairs]
    lanes = _buffers(line_sums(op))
    opening = [f"{lanes} = lanes"] if line_sums(op) else []
    arguments = "coefficients, rows, row_number, ENCODINGS: tl.constexpr, MASTER_KIND: tl.constexpr"
    source = [
        "@triton.jit",
        f"def body(slab, lanes, {arguments}):",
        *indent([*opening, *lines[: len(op.code.body)], f"return {lanes}"], 4),
        "",
        "@triton.jit",
        "def tail(slab, lanes):",
        *indent([*opening, *lines[len(op.code.body) :]] or ["pass"], 4),
    ]
    return "\n".join(source) + "\n"


def _call(program: Program, instruction: Instruction, operand: int) -> str:
    opcode, per, sources, targets, _, is_peak = instruction
    if opcode is not Opcode.RUN:
        source, target = (f"b{buffers[0]}" if buffers else "" for buffers in (sources, targets))
        return _CALLS[opcode].format(
            per=per.value, source=source, target=target, operand=operand, is_peak=is_peak
        )
    stage, count = program.stages[operand], len(program.stages[operand].coefficients)
    earlier = sum(len(each.coefficients) for each in program.stages[:operand])
    own = f"coefficients + rows * {earlier} + row_number * {count}"
    common = f"{count}, elementwise_{program.stage_ids[operand]}"
    if per is Per.ELEMENT:
        rest = f"{stage.reads}, {stage.writes}, ENCODINGS, MASTER_KIND"
        call = f"slabs.run_on_elements(slab, {own}, {_buffers(sources)}, {common}, {rest})"
    else:
        read = dict(zip(sorted(stage.slots_read), sources, strict=True))
        slots = (Slot(stage.extent, number) for number in range(len(program.slots[stage.extent])))
        values = " ".join(f"b{read[slot]}," if slot in read else "0.0," for slot in slots)
        call = f"slabs.run_on_lines(slab, {per.value}, {own}, ({values}), {common}, {stage.writes})"
    return f"{_buffers(targets)} = {call}" if targets else call


def _buffers(numbers: Iterable[int]) -> str:
    return f"({' '.join(f'b{number},' for number in numbers)})"
