"""Prints a program as C++ stage structs, which the CPU and CUDA back ends both compile."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence

from fusedopt.backends.tables.printer import Printer, indent, plain_name
from fusedopt.lang.contents import Contents
from fusedopt.lang.extents import ELEMENTS
from fusedopt.lang.program import Node, Program, Stage

_TYPES = {(False, False): "double", (False, True): "bool"}
_TYPES |= {(True, False): "Floats", (True, True): "Mask"}


class _CppPrinter(Printer):
    spellings = {
        "option": "tensor.option({slot})",
        "scalar": "tensor.scalar(kFirstScalar + {slot})",
        "length": "tensor.length(kFirstLength + {slot})",
        "sum": "tensor.sum({slot})",
        "slot": "x[{slot}]",
        "abs": "magnitude({0})",
        "bits": "bit_pattern({0})",
        "from_bits": "from_bit_pattern({0})",
        "sqrt": "root({0})",
        "powi": "powi({0}, {1})",
        "where": "select({0}, {1}, {2})",
        "spread": "splat({0})",
        "and": "{0} && {1}",
        "or": "{0} || {1}",
        "not": "!{0}",
    }

    def spelling(self, node: Node) -> str | None:
        return f"tensor.{node.name}()" if node.op == "given" else super().spelling(node)

    def literal(self, number: float, varies: bool) -> str:
        text = repr(number).replace("inf", "infinity()").replace("nan", "not_a_number()")
        # A per-element constant is rounded from its float64 value, as a coefficient is.
        return f"float({text})" if varies else text

    def declaration(self, node: Node, name: str, expression: str) -> str:
        return f"const {_TYPES[node.kind.varies, node.kind.boolean]} {name} = {expression};"


@functools.cache
def source_of(program: Program) -> str:
    """The stages of `program`, and the macros of a library.h that make kernels of them."""
    indices = range(len(program.stages))
    body = [line for index in indices for line in (*_stage(program, index), "")]
    for index in indices:
        names = (kernel_name(program, role, index) for role in ("per_tensor", "elementwise"))
        body.append(f"FUSEDOPT_STAGE_KERNELS(Stage{index}, {', '.join(names)})")
    if program.lines:
        stages = ", ".join(f"Stage{index}" for index in indices)
        body.append(f"FUSEDOPT_SLAB_KERNEL({kernel_name(program, 'slabs')}, {stages})")
    return generated_file(f"the rule {identifier_of(program)}", [], [*body, ""])


@functools.cache
def identifier_of(program: Program) -> str:
    return plain_name(program.name)


def kernel_name(program: Program, role: str, stage: int | None = None) -> str:
    """The name under which a library exports a kernel, and a profiler shows it."""
    return f"fusedopt_{identifier_of(program)}_{role}{'' if stage is None else f'_{stage}'}"


def constant_name(name: str) -> str:
    return f"k{name.title().replace('_', '')}"


def generated_file(source: str, preamble: Sequence[str], body: Sequence[str]) -> str:
    inner = ["namespace fusedopt {", "", *body, "}  // namespace fusedopt", ""]
    return "\n".join([f"// Generated from {source}. Do not edit.", *preamble, *inner])


def _stage(program: Program, index: int) -> list[str]:
    stage = program.stages[index]
    per_tensor, elementwise, fields = _CppPrinter(), _CppPrinter(), _CppPrinter()

    names = [fields.claim(node.name or _field_name(node)) for node in stage.coefficients]
    types = ["bool" if node.kind.boolean else "float" for node in stage.coefficients]
    results = per_tensor.compute([*stage.coefficients, *stage.scalar_stores.values()], False)
    targets = [f"k.{name}" for name in names]
    targets += [f"tensor.scalar(kFirstScalar + {slot})" for slot in stage.scalar_stores]
    for target, kind, result in zip(targets, types + ["double"] * len(targets), results):  # noqa: B905
        per_tensor.lines.append(f"{target} = {f'float({result})' if kind == 'float' else result};")

    for node, name in zip(stage.coefficients, names, strict=True):
        elementwise.provide(node, f"k.{name}")
    for operand, node in enumerate(stage.line_inputs):
        elementwise.provide(node, f"lines[{operand}]")
    results = elementwise.compute(stage.roots, True)
    targets = [f"x[{slot}]" for slot in stage.stores]
    targets += [f"terms[{term}]" for term in range(len(stage.terms))]
    elementwise.lines += [
        f"{target} = {text};" for target, text in zip(targets, results, strict=True)
    ]

    members = [
        *(f"static constexpr {constant}" for constant in _constants(program, stage)),
        "",
        "struct Coefficients {",
        *(f"  {kind} {name};" for kind, name in zip(types, names, strict=True)),
        "};",
        *_function("per_tensor", per_tensor.lines, tensor="const Scalars&", k="Coefficients&"),
        *_function(
            "elementwise",
            elementwise.lines,
            k="const Coefficients&",
            x="Floats*",
            lines="const Floats*",
            terms="Floats*",
        ),
    ]
    return [f"struct Stage{index} : StageDefaults {{", *indent(members, 2), "};"]


def _constants(program: Program, stage: Stage) -> Iterator[str]:
    """The constants in which this stage differs from `StageDefaults` in csrc/core/stage.h."""
    slots = program.slots[stage.extent]
    if stage.extent != ELEMENTS or stage.operands:
        walk = "kTiles" if stage.operands else "kLines"
        yield f"Walk kWalk = Walk::{walk};  // over the {stage.extent.name}"
    masks = dict(kReads=stage.reads, kWrites=stage.writes)
    if stage.extent == ELEMENTS:
        masks["kAlwaysFp32"] = program.fp32_slots
        masks["kBf16Scratch"] = program.bf16_scratch
        masks |= {f"kHolds{each.name.title()}": program.slots_holding(each) for each in Contents}
    for name, bits in masks.items():
        chosen = ", ".join(plain_name(s or "scratch") for i, s in enumerate(slots) if bits >> i & 1)
        yield from [f"unsigned {name} = {bits:#b};  // {chosen}"] if bits else []
    states, scalars = len(program.slots[ELEMENTS]) - 2, len(program.scalars)
    counts = {
        "kAdvancesStep": stage.advances_step,
        "kSlots": len(slots),
        "kFirstScalar": states if scalars else 0,
        "kFirstLength": states + scalars if program.lengths else 0,
        "kSums": stage.sums,
        "kTerms": len(stage.terms),
        "kPeaks": stage.peaks,
        "kLineInputs": len(stage.line_inputs),
        "kFirstOperand": stage.first_operand if stage.operands else 0,
        "kRowOperands": stage.row_operands,
    }
    for name, value in counts.items():
        if value is True:
            yield f"bool {name} = true;"
        elif value:
            is_mask = name in ("kPeaks", "kRowOperands")
            yield f"unsigned {name} = {value:#b};" if is_mask else f"int {name} = {value};"


def _function(name: str, body: Sequence[str], **types: str) -> list[str]:
    """Print a member function. Unused arguments get no name, or the compiler would warn."""
    used = set(re.findall(r"\b(\w+)[.[]", "\n".join(body)))
    arguments = ", ".join(kind + f" {word}" * (word in used) for word, kind in types.items())
    return ["", f"static FUSEDOPT_INLINE void {name}({arguments}) {{", *indent(body, 2), "}"]


def _field_name(node: Node) -> str:
    """A name for a coefficient that has none. A test of the option `x` is called `has_x`."""
    first = node.args[0] if node.args else None
    if node.op == "ne" and isinstance(first, Node) and first.name:
        return f"has_{first.name}"
    return "test" if node.kind.boolean else "factor"
