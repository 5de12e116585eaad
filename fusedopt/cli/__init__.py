"""The commands of `python -m fusedopt`."""

import argparse
import sys

from fusedopt.cli import build, check, info
from fusedopt.compat.redirects import launch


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
        help="run a script with fusedopt's optimizers in place of other libraries'",
        description="Run a script or a module. Its imports of the optimizers of apex, DeepSpeed "
        "and TransformerEngine give fusedopt's.",
        allow_abbrev=False,
    )
    launcher.add_argument(
        "--torch", dest="with_torch", action="store_true", help="also replace torch.optim's classes"
    )
    launcher.add_argument(
        "-m", dest="is_module", action="store_true", help="run a module, as python -m does"
    )
    # One list keeps a "--" that belongs to the script, which argparse would otherwise remove.
    launcher.add_argument(
        "command", nargs=argparse.PARSER, metavar="SCRIPT_OR_MODULE", help="and its arguments"
    )
    launcher.set_defaults(run=lambda command, **how: launch.run(command[0], command[1:], **how))
    options = vars(parser.parse_args())
    options.pop("run")(**options)
