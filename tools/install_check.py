"""Builds a small release, and trains with each of its files and a git URL, outside the checkout.

The manylinux wheel runs under each torch that is named, and the others under the last.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import tempfile
import venv
from pathlib import Path

from tools import release

#: An optimizer beyond the core, whose kernels the wheel must also have.
SHIPPED = "Adagrad"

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
assert "site-packages" in fusedopt.__file__ and optimizer.backends_used == {sys.argv[2]}
assert (importlib.resources.files(fusedopt) / "compat/redirects/startup/sitecustomize.py").is_file()
assert losses[-1] < losses[0] / 2
if torch.version.cuda and sys.argv[1:] == ["AdamW", "cpu"]:
    from fusedopt.backends.native import choice, nvrtc
    from fusedopt.cli import programs

    adamw = choice.Libraries(programs.by_default()["AdamW"], choice.FP32, "cuda").specialised
    compiler = nvrtc.Nvrtc(90)
    assert b"ELF" in nvrtc.member(compiler.compile(adamw.source(compiler.target)), "code")
    print(f"{compiler.describe()} has compiled AdamW")
print(f"{sys.argv[1]} under torch {torch.__version__}: loss {losses[0]:.3f} -> {losses[-1]:.3f}")
"""


def check(requirement: str, wheel: Path, others: dict[str, str]) -> None:
    """`others` maps each further thing to install to the back end that it must give."""
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        Path(folder, "train.py").write_text(TRAINING)

        def python(*arguments: str, **variables: str) -> None:
            environment = os.environ | {"FUSEDOPT_CACHE": f"{folder}/cache"} | variables
            command = [f"{folder}/bin/python", "-m", *arguments]
            subprocess.run(command, cwd=folder, env=environment, check=True)

        train, install = ("fusedopt", "run", "--torch", "train.py"), ("pip", "install", "--quiet")
        python(*install, "--no-compile", requirement, "numpy", str(wheel))
        python("fusedopt", "info")
        for name in ("AdamW", SHIPPED):
            python(*train, name, "cpu", PATH="", CXX="")
        python(*train, "Adamax", "cpu")
        python("fusedopt", "check")
        for source, backend in others.items():
            print(f"Installing {source}", flush=True)
            python(*install, "--no-deps", "--force-reinstall", source, FUSEDOPT_CUDA="OFF")
            python(*train, "AdamW", backend, PATH="", CXX="")


def commit_of(archive: Path) -> str:
    """A git URL of the archive's sources, which works even if the checkout is no repository."""
    shutil.unpack_archive(archive, archive.parent)
    tree = archive.with_name(archive.name.removesuffix(".tar.gz"))
    author = "-c", "user.name=check", "-c", "user.email=check@localhost"
    for command in (["init", "--quiet"], ["add", "."], [*author, "commit", "--quiet", "-m", "all"]):
        subprocess.run(["git", *command], cwd=tree, check=True)
    return f"git+{tree.as_uri()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requirements", nargs="+", help="such as torch==2.6.0")
    *earlier, last = parser.parse_args().requirements
    with tempfile.TemporaryDirectory() as folder:
        archive, wheel, pure = release.build(Path(folder), SHIPPED, "9.0")
        assert "manylinux" in wheel.name
        assert pure.name.endswith("-none-any.whl")
        for requirement in earlier:
            check(requirement, wheel, {})
        check(last, wheel, {str(pure): "reference", str(archive): "cpu", commit_of(archive): "cpu"})


if __name__ == "__main__":
    main()
