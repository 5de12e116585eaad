"""Rewrite csrc/generated from the rules in fusedopt/optim."""

from pathlib import Path

from fusedopt.codegen.cpp import headers
from fusedopt.optim import COMPILED_RULES

GENERATED = Path(__file__).resolve().parents[1] / "csrc" / "generated"


def main() -> None:
    files = headers(COMPILED_RULES)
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
