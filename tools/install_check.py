"""Build one wheel, and train with it outside the checkout under each torch that is named.

It trains an optimizer of the core where there is no compiler, and another where there is one.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

TRAINING = """
import importlib.resources, sys, torch, fusedopt

model = torch.nn.Linear(64, 64, dtype=torch.bfloat16)
kind = getattr(torch.optim, sys.argv[1])
optimizer, losses = kind(model.parameters(), 0.01, max_grad_norm=1.0), []
for _ in range(20):
    optimizer.zero_grad()
    losses.append(model(torch.ones(64, dtype=torch.bfloat16)).square().mean())
    losses[-1].backward()
    optimizer.step()
assert "site-packages" in fusedopt.__file__ and optimizer.backends_used == {"cpu"}
assert (importlib.resources.files(fusedopt) / "compat/redirects/startup/sitecustomize.py").is_file()
assert losses[-1] < losses[0] / 2
if torch.version.cuda and sys.argv[1] == "AdamW":
    from fusedopt.backends.native import choice, nvrtc
    from fusedopt.cli import programs

    adamw = choice.Libraries(programs.by_default()["AdamW"], choice.FP32, "cuda").specialised
    compiler = nvrtc.Nvrtc(90)
    assert b"ELF" in nvrtc.member(compiler.compile(adamw.source(compiler.target)), "code")
    print(f"{compiler.describe()} has compiled AdamW")
print(f"{sys.argv[1]} under torch {torch.__version__}: loss {losses[0]:.3f} -> {losses[-1]:.3f}")
"""


def check(wheel: Path, requirement: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        Path(folder, "train.py").write_text(TRAINING)

        def python(*arguments: str, **variables: str) -> None:
            environment = os.environ | {"FUSEDOPT_CACHE": f"{folder}/cache"} | variables
            command = [f"{folder}/bin/python", "-m", *arguments]
            subprocess.run(command, cwd=folder, env=environment, check=True)

        python("pip", "install", "--quiet", "--no-compile", requirement, "numpy", str(wheel))
        python("fusedopt", "info")
        python("fusedopt", "run", "--torch", "train.py", "AdamW", PATH="", CXX="")
        python("fusedopt", "run", "--torch", "train.py", "Adamax")
        python("fusedopt", "check")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requirements", nargs="+", help="such as torch==2.6.0")
    requirements = parser.parse_args().requirements
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation"]
        subprocess.run([*pip, "--wheel-dir", folder, ROOT], check=True)
        (wheel,) = Path(folder).glob("*.whl")
        print(f"{wheel.name}: {wheel.stat().st_size / 1e6:.0f} MB", flush=True)
        for requirement in requirements:
            check(wheel, requirement)


if __name__ == "__main__":
    main()
