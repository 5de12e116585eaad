"""Rewrite csrc/generated, which has what a build needs and could not work out without torch."""

import json
from pathlib import Path

from fusedopt.backends.native import header
from fusedopt.cli import programs

GENERATED = Path(__file__).resolve().parents[1] / "csrc" / "generated"


def files() -> dict[str, str]:
    """The layout of the tables, the core's programs, and the formats of the core's libraries."""
    texts, listed = {"layout.h": header.text()}, dict[str, list[object]]()
    for engine in ("cpu", "cuda"):
        own = [each for each in programs.libraries(programs.core(), engine) if each.formats]
        texts |= {f"{library.name}.inc": library.program for library in own}
        listed[engine] = [[library.name, *library.formats] for library in own]
    return texts | {"core.json": json.dumps(listed, indent=1) + "\n"}


def main() -> None:
    texts = files()
    for path in GENERATED.iterdir():
        if path.name not in texts:
            path.unlink()
    for name, text in texts.items():
        path = GENERATED / name
        # An untouched file is not compiled again.
        if not path.exists() or path.read_text() != text:
            path.write_text(text)


if __name__ == "__main__":
    main()
