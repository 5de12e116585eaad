"""The commands of `python -m fusedopt`."""

import argparse
import sys
from typing import Any

from fusedopt.cli import build, check, info
from fusedopt.compat.redirects import command, launch, takeover


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fusedopt")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("info", help="the back ends here, and why").set_defaults(run=info.run)
    checker = commands.add_parser("check", help="prove parity on this hardware")
    checker.set_defaults(run=lambda: sys.exit(0 if check.run() else 1))
    builder = commands.add_parser(
        "build",
        help="compile kernels ahead of time, into the cache",
        description="Compile kernels into the cache, so that later runs need no compiler. They are "
        "for this kind of CPU, and for the GPUs in TORCH_CUDA_ARCH_LIST or else for the visible "
        "ones.",
    )
    builder.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="an optimizer such as Lion, or a rule of your own as module:Class. The default is "
        "every built-in optimizer",
    )
    builder.add_argument("--device", choices=("cpu", "cuda"), help="compile for this alone")
    builder.set_defaults(run=build.run)
    launcher = commands.add_parser(
        "run",
        help="run a script or a command with fusedopt's optimizers in place of other libraries'",
        usage="%(prog)s [--torch] [--keep LIBRARY] (SCRIPT | -m MODULE | -- COMMAND) ...",
        description="Run a script, a module or any command, such as `accelerate launch`. It and "
        "its children get fusedopt's optimizers in place of those of bitsandbytes, apex, DeepSpeed "
        "and TransformerEngine, and for the `optim` of transformers' Trainer.",
        allow_abbrev=False,
    )
    launcher.add_argument(
        "--torch", dest="with_torch", action="store_true", help="also replace torch.optim's classes"
    )
    launcher.add_argument(
        "--keep",
        action="append",
        default=[],
        choices=takeover.KEEPABLE,
        metavar="LIBRARY",
        help=f"leave one of these alone: {', '.join(takeover.KEEPABLE)}. It may be repeated",
    )
    launcher.add_argument(
        "-m", dest="is_module", action="store_true", help="run a module, as python -m does"
    )
    # One list keeps a "--" that belongs to the script, which argparse would otherwise remove.
    launcher.add_argument(
        "words", nargs=argparse.PARSER, metavar="...", help="what to run, and its arguments"
    )
    launcher.set_defaults(run=_run)
    options = vars(parser.parse_args())
    options.pop("run")(**options)


def _run(words: list[str], is_module: bool, **how: Any) -> None:
    # Whether argparse keeps a "--" in front of the words depends on Python's version.
    is_command = "--" in sys.argv[-len(words) - 1 :][:2]
    words = words[words[0] == "--" :]
    if is_command and not is_module:
        sys.exit(command.run(words, **how))
    launch.run(words[0], words[1:], is_module=is_module, **how)
