"""PTX text to lists of instructions."""

import functools
import re
from typing import NamedTuple

from tests.support.machine_code import functions


class Instruction(NamedTuple):
    guard: str | None
    operation: str
    modifiers: tuple[str, ...]
    #: Strings; or, for a vector, a tuple of them. An address keeps its brackets.
    operands: tuple


class Kernel(NamedTuple):
    name: str
    #: The size in bytes of each parameter, by name.
    parameters: dict[str, int]
    shared: list[str]
    instructions: list[Instruction]
    labels: dict[str, int]


@functools.lru_cache(maxsize=2)
def parse(ptx):
    """For each kernel in `ptx`, by name, a function that gives it. Most are never asked for."""
    ptx = re.sub(r"//.*|^\s*\.(?:loc|file)\s.*", "", ptx, flags=re.MULTILINE)
    shared = list(dict.fromkeys(re.findall(r"\.shared .*?(\w+)\[", ptx)))
    texts = functions(ptx, r"\.entry").items()
    kernel = functools.partial(_kernel, shared=shared)
    return {name: functools.cache(functools.partial(kernel, name, text)) for name, text in texts}


def _kernel(name, text, shared):
    head, body = text.split("{", 1)
    declared = re.findall(r"\.param .*?\.[bfsu](\d+) .*?(\w+_param_\d+)(?:\[(\d+)\])?", head)
    parameters = {each: int(bits) // 8 * int(length or 1) for bits, each, length in declared}
    instructions, labels = [], {}
    for statement in body.split(".section")[0].split(";"):
        # Labels and the braces of inner scopes may stand before an instruction.
        prefix, statement = re.match(r"((?:[\s{}]|\$?\w+:)*)(.*)", statement, re.DOTALL).groups()
        labels |= dict.fromkeys(re.findall(r"(\$?\w+):", prefix), len(instructions))
        if statement and not statement.startswith("."):
            guard, opcode, rest = re.match(
                r"(?:@(\S+)\s+)?(\S+)(.*)", statement, re.DOTALL
            ).groups()
            operands = re.findall(r"\{[^}]*\}|\[[^]]*\]|[^,]+", re.sub(r"\s", "", rest))
            operation, *modifiers = opcode.split(".")
            instructions.append(
                Instruction(guard, operation, (*modifiers,), (*map(_operand, operands),))
            )
    return Kernel(name, parameters, shared, instructions, labels)


def _operand(text):
    return tuple(text[1:-1].split(",")) if text.startswith("{") else text
