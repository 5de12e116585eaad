"""Rewrite csrc/generated from the rules in fusedopt/optim and the layout of the tables."""

from pathlib import Path

from fusedopt.backends import table
from fusedopt.codegen.cpp import headers
from fusedopt.optim import COMPILED_RULES, compiled_programs

GENERATED = Path(__file__).resolve().parents[1] / "csrc" / "generated"


def main() -> None:
    programs = {rule: compiled_programs(rule) for rule in COMPILED_RULES}
    files = {**headers(programs), "layout.h": table.cpp_header()}
    for path in GENERATED.iterdir():
        if path.name not in files:
            path.unlink()
    for name, text in files.items():
        path = GENERATED / name
        # An untouched file is not compiled again.
        if not path.exists() or path.read_text() != text:
            path.write_text(text)


if __name__ == "__main__":
    main()
