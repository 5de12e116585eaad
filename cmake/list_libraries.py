"""Writes the sources of the libraries that a build ships, and a CMake file that lists them.

python list_libraries.py FOLDER MACHINE RULES
"""

from __future__ import annotations

import importlib.util
import json
import re
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
GENERATED = ROOT / "csrc/generated"


def import_without_torch(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None
    assert spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


library = import_without_torch(ROOT / "fusedopt/backends/native/library.py")


def libraries_of(rules: str, engine: str) -> list[Any]:
    """`rules` is "core", "all", or the names of the optimizers to ship beside the core."""
    found = [library.COMMON_KERNELS] * (engine == "cuda")
    for name, *formats in json.loads((GENERATED / "core.json").read_text())[engine]:
        found.append(library.Library(name, (GENERATED / f"{name}.inc").read_text(), (*formats,)))
    if rules.lower() == "core":
        return found
    sys.path.insert(0, str(ROOT))
    from fusedopt.cli import programs

    try:
        wanted = programs.named([] if rules.lower() == "all" else re.findall(r"[^\s,;]+", rules))
    except ValueError as error:
        sys.exit(f"FUSEDOPT_RULES must be core, all, or a list of optimizers, but {error}")
    return list(dict.fromkeys([*found, *programs.libraries(wanted, engine)]))


def main(folder: Path, machine: str, rules: str) -> None:
    is_x86 = machine.lower() in ("x86_64", "amd64")
    # Hardly any x86 CPU lacks AVX2, so there the portable libraries are left to their first use.
    instruction_sets = ["avx2", "avx512"] if is_x86 else ["portable"]
    targets = [library.cpu_target(each, machine) for each in instruction_sets]
    lines = [f"set(FUSEDOPT_INTERFACE_DIGEST {library.interface_digest()})"]
    for target in (*targets, library.cuda_target()):
        for each in libraries_of(rules, target.engine):
            # The name changes with any header, so a source that exists need not be written again.
            source = folder / "sources" / each.file_name(target)
            source = source.with_suffix(".cpp" if target.engine == "cpu" else ".cu")
            if not source.exists():
                source.parent.mkdir(exist_ok=True)
                source.write_text(each.source(target))
            lines.append(f"ship_{target.engine}_library({source.stem} {' '.join(target.flags)})")
    (folder / "libraries.cmake").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
