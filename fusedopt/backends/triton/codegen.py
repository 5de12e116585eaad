"""Prints a stage as the two Triton functions that the Triton back end's kernels call."""

from __future__ import annotations

import math
from collections.abc import Iterable

from fusedopt.backends.tables.printer import Printer, indent
from fusedopt.lang.program import Node, Program

# On float32, Triton's plain division and square root are approximations.
_ON_FLOAT32 = {
    "div": "tl.div_rn({0}, {1})",
    "sqrt": "tl.sqrt_rn({0})",
    "bits": "({0}).to(tl.int32, bitcast=True).to(tl.float32)",
    "from_bits": "({0}).to(tl.int32).to(tl.float32, bitcast=True)",
}


class _TritonPrinter(Printer):
    spellings = {
        "option": "options[{slot}]",
        "given": "given[{slot}]",
        "scalar": "scalars[{slot}]",
        "sum": "sums[{slot}]",
        "length": "lengths[{slot}]",
        "slot": "x[{slot}]",
        "abs": "tl.abs({0})",
        "bits": "({0}).to(tl.int64, bitcast=True).to(tl.float64)",
        "from_bits": "({0}).to(tl.int64).to(tl.float64, bitcast=True)",
        "sqrt": "tl.sqrt({0})",
        "powi": "powi({0}, {1})",
        "where": "tl.where({0}, {1}, {2})",
        "spread": "{0}",
        "and": "{0} & {1}",
        "or": "{0} | {1}",
        "not": "~{0}",
    }

    def spelling(self, node: Node) -> str | None:
        exact = _ON_FLOAT32.get(node.op) if node.kind.varies else None
        return exact or super().spelling(node)

    def literal(self, number: float, varies: bool) -> str:
        # Triton may round a bare Python float to float32, and tl.full drops the sign of zero.
        if number == 0 and math.copysign(1, number) < 0:
            return f"({self.literal(0.0, varies)} * -1)"
        text = repr(number) if math.isfinite(number) else f'float("{number}")'
        return f"tl.full((), {text}, tl.float{32 if varies else 64})"

    def declaration(self, node: Node, name: str, expression: str) -> str:
        return f"{name} = {expression}"


def stage_source(program: Program, index: int) -> str:
    """Source of `per_tensor_<id>` and `elementwise_<id>`, which need `triton`, `tl` and `powi`.

    The per-tensor function returns the coefficients and the per-tensor state. The elementwise one
    returns the slots and the terms. Each result is a tuple, in which whatever the stage does not
    store is unchanged.
    """
    stage = program.stages[index]
    per_tensor, elementwise = _TritonPrinter(), _TritonPrinter()

    results = per_tensor.compute([*stage.coefficients, *stage.scalar_stores.values()], False)
    count = len(stage.coefficients)
    scalars = _updated("scalars", len(program.scalars), stage.scalar_stores, results[count:])
    per_tensor.lines.append(f"return {_tuple(results[:count])}, {scalars}")

    for slot, node in enumerate(stage.coefficients):
        # A condition is tested as an integer, because Triton's interpreter gives floats when it
        # broadcasts a comparison of floats.
        elementwise.provide(
            node, f"(k[{slot}].to(tl.int32) != 0)" if node.kind.boolean else f"k[{slot}]"
        )
    for operand, node in enumerate(stage.line_inputs):
        elementwise.provide(node, f"lines[{operand}]")
    results = elementwise.compute(stage.roots, True)
    count = len(stage.stores)
    elements = _updated("x", len(program.slots[stage.extent]), stage.stores, results[:count])
    elementwise.lines.append(f"return {elements}, {_tuple(results[count:])}")

    lines = [
        "@triton.jit",
        f"def per_tensor_{program.stage_ids[index]}(options, given, scalars, lengths, sums):",
        *indent(per_tensor.lines, 4),
        "",
        "@triton.jit",
        f"def elementwise_{program.stage_ids[index]}(k, x, lines):",
        *indent(elementwise.lines, 4),
    ]
    return "\n".join(lines) + "\n"


def _updated(source: str, size: int, slots: Iterable[int], results: Iterable[str]) -> str:
    stored = dict(zip(slots, results, strict=True))
    return _tuple(stored.get(slot, f"{source}[{slot}]") for slot in range(size))


def _tuple(items: Iterable[str]) -> str:
    return f"({' '.join(f'{item},' for item in items)})"
