"""The base of the C++ and Triton printers, which turn nodes into straight-line code."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

from fusedopt.lang.program import Node, ancestors

_ARITHMETIC = {"add": ("+", 2), "sub": ("-", 2), "mul": ("*", 3), "div": ("/", 3)}
_COMPARISONS = {"lt": ("<", 1), "le": ("<=", 1), "eq": ("==", 1), "ne": ("!=", 1)}
_ATOM = 4


class Printer:
    """Prints one function body. A subclass supplies the spelling of its language."""

    #: Format strings for primitives that are not infix arithmetic, and for reads of each source.
    spellings: ClassVar[Mapping[str, str]]

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._texts: dict[Node, str] = {}
        self._taken = set[str]()

    def literal(self, number: float, varies: bool) -> str:
        raise NotImplementedError

    def declaration(self, node: Node, name: str, expression: str) -> str:
        raise NotImplementedError

    def spelling(self, node: Node) -> str | None:
        # The back end has already broadcast a line's value to the elements.
        if node.op == "spread" and isinstance(node.args[0], Node) and node.args[0].kind.varies:
            return "{0}"
        return self.spellings.get(node.op)

    def claim(self, wanted: str) -> str:
        """Reserve and return an identifier like `wanted`, with a number if that is taken.

        It ends with one underscore, as no keyword, macro or name of a back end does.
        """
        name = wanted = plain_name(wanted)
        count = 1
        while name in self._taken:
            count += 1
            name = f"{wanted}_{count}"
        self._taken.add(name)
        return f"{name}_"

    def provide(self, node: Node, text: str) -> None:
        """Let `text` stand for `node`, which the function is given and does not compute."""
        self._texts[node] = text

    def compute(self, roots: Sequence[Node | float], varies: bool) -> list[str]:
        """Return an expression for each root, and append the declarations that it needs to `lines`.

        A node gets a variable if it has a name, is used twice, or reads an input. Since all inputs
        are copied to variables first, the caller may store the results in any order.
        """
        nodes = [node for node in ancestors(roots, self._texts) if node not in self._texts]
        uses = Counter([*roots, *(arg for node in nodes for arg in node.args)])
        for node in nodes:
            if node.name or uses[node] > 1 or not node.args:
                name = self.claim(node.name or ("shared" if node.args else "reduced"))
                self.lines.append(self.declaration(node, name, self._text(node, varies)[0]))
                self._texts[node] = name
        return [self._text(root, varies)[0] for root in roots]

    def _text(self, node: Node | float, varies: bool) -> tuple[str, int]:
        """An expression for `node`, and how tightly it binds."""
        if not isinstance(node, Node):
            return self.literal(node, varies), _ATOM
        if node in self._texts:
            return self._texts[node], _ATOM
        args = [self._text(arg, varies) for arg in node.args]
        if (spelling := self.spelling(node)) is None:
            symbol, binding = (_ARITHMETIC | _COMPARISONS)[node.op]
            # Floating point is not associative: a right operand of equal rank keeps its brackets.
            return f"{_bound(args[0], binding)} {symbol} {_bound(args[1], binding + 1)}", binding
        if node.kind.boolean:
            return spelling.format(*(_bound(arg, _ATOM) for arg in args)), 0
        return spelling.format(*(text for text, _ in args), slot=node.slot), _ATOM


def plain_name(name: str) -> str:
    """A name of the user's, cut down to what is harmless in source code and in a path."""
    words = "_".join(re.findall("[A-Za-z0-9]+", name[:64]))
    return words if words[:1].isalpha() else f"v{words}"


def _bound(expression: tuple[str, int], binding: int) -> str:
    text, own_binding = expression
    return text if own_binding >= binding else f"({text})"


def indent(lines: Iterable[str], spaces: int) -> list[str]:
    return [" " * spaces + line if line else line for line in lines]
