"""Prints a program as C++ stage structs, which the CPU and CUDA engines both compile."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusedopt.codegen.printer import Printer, indent
from fusedopt.lang.rule import Rule
from fusedopt.lang.tracer import Node, Program, trace

_TYPES = {(False, False): "double", (False, True): "bool"}
_TYPES |= {(True, False): "Floats", (True, True): "Mask"}


class _CppPrinter(Printer):
    spellings = {  # noqa: RUF012
        "option": "tensor.option({slot})",
        "scalar": "tensor.scalar(kStates + {slot})",
        "sum": "tensor.sum({slot})",
        "element": "x[{slot}]",
        "sqrt": "root({0})",
        "powi": "powi({0}, {1})",
        "where": "select({0}, {1}, {2})",
        "spread": "splat({0})",
        "and": "{0} && {1}",
        "or": "{0} || {1}",
        "not": "!{0}",
    }
    reserved = frozenset({"tensor", "k", "x", "terms", "root", "powi", "select", "splat"})

    def spelling(self, node: Node) -> str | None:
        return f"tensor.{node.name}()" if node.op == "given" else super().spelling(node)

    def literal(self, number: float, per_element: bool) -> str:
        text = repr(number) if math.isfinite(number) else repr(number).upper()
        text = text.replace("INF", "HUGE_VAL")
        # Rounded from float64, as every other coefficient is.
        return f"float({text})" if per_element else text

    def declaration(self, node: Node, name: str, expression: str) -> str:
        return f"const {_TYPES[node.kind]} {name} = {expression};"


def headers(rules: Sequence[type[Rule]]) -> dict[str, str]:
    """The contents of csrc/generated, by file name."""
    files, stages = {}, []
    for rule in rules:
        body = []
        for program in map(trace, rule.variants()):
            for index in range(len(program.stages)):
                stages.append(_struct_name(program, index))
                body += [*_stage(program, index), ""]
        source = f"{rule.__module__}.{rule.__name__}"
        files[f"{rule.name}.h"] = _header(source, ["core/primitives.h"], body)
    listing = ["using Stages = StageList<", *indent(",\n".join(stages).split("\n"), 4)]
    listing[-1] += ">;"
    includes = ["core/engine.h", *(f"generated/{name}" for name in files)]
    files["stages.h"] = _header("the list of rules", includes, [*listing, ""])
    return files


def _header(source: str, includes: Sequence[str], body: Sequence[str]) -> str:
    lines = [
        f"// Generated from {source} by `make generate`. Do not edit.",
        "#pragma once",
        "",
        *(f'#include "{include}"' for include in includes),
        "",
        "namespace fusedopt {",
        "",
        *body,
        "}  // namespace fusedopt",
    ]
    return "\n".join(lines) + "\n"


def _struct_name(program: Program, index: int) -> str:
    return f"{program.rule.variant_name.title().replace('_', '')}Stage{index}"


def _stage(program: Program, index: int) -> list[str]:
    stage = program.stages[index]
    elements = ("param", "grad", *program.rule.state)
    finish, sweep, fields = _CppPrinter(), _CppPrinter(), _CppPrinter()

    names = [fields.claim(node.name or _field_name(node)) for node in stage.coefficients]
    types = ["bool" if node.kind.boolean else "float" for node in stage.coefficients]
    results = finish.compute([*stage.coefficients, *stage.scalar_stores.values()], False)
    targets = [f"k.{name}" for name in names]
    targets += [f"tensor.scalar(kStates + {slot})" for slot in stage.scalar_stores]
    for target, kind, result in zip(targets, types + ["double"] * len(targets), results):  # noqa: B905
        finish.lines.append(f"{target} = {f'float({result})' if kind == 'float' else result};")

    for node, name in zip(stage.coefficients, names, strict=True):
        sweep.provide(node, f"k.{name}")
    results = sweep.compute([*stage.element_stores.values(), *stage.terms], True)
    targets = [f"x[{slot}]" for slot in stage.element_stores]
    targets += [f"terms[{term}]" for term in range(len(stage.terms))]
    sweep.lines += [f"{target} = {text};" for target, text in zip(targets, results, strict=True)]

    def mask(name: str, bits: int) -> str:
        chosen = ", ".join(element for i, element in enumerate(elements) if bits >> i & 1)
        return f"static constexpr unsigned {name} = {bits:#b};  // {chosen or 'nothing'}"

    members = [
        f'static constexpr const char* kId = "{program.stage_ids[index]}";',
        f"static constexpr bool kAdvancesStep = {str(stage.advances_step).lower()};",
        f"static constexpr int kStates = {len(program.rule.state)};",
        f"static constexpr int kSums = {len(stage.terms)};",
        mask("kReads", stage.reads),
        mask("kWrites", stage.writes),
        "",
        "struct Coefficients {",
        *(f"  {kind} {name};" for kind, name in zip(types, names, strict=True)),
        "};",
        "",
        "static FUSEDOPT_INLINE void finish(const Scalars& tensor, Coefficients& k) {",
        *indent(finish.lines, 2),
        "}",
        "",
        "static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, "
        f"Floats*{' terms' if stage.terms else ''}) {{",
        *indent(sweep.lines, 2),
        "}",
    ]
    return [f"struct {_struct_name(program, index)} {{", *indent(members, 2), "};"]


def _field_name(node: Node) -> str:
    """For an unnamed coefficient: a switch takes the name of the option that it tests."""
    first = node.args[0]
    if node.op == "ne" and isinstance(first, Node) and first.name:
        return f"has_{first.name}"
    return "test" if node.kind.boolean else "factor"
