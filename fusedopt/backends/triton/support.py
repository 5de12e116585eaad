"""Whether Triton can run on a device, and whether it is exact there."""

from __future__ import annotations

import os
import re
import warnings
from typing import Any

import torch

from fusedopt import devices
from fusedopt.plan.backend import Backend, UnavailableError

OLDEST_TRITON = (3, 6)


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def known_inexactness(triton_version: str, platform: str, architecture: int | str) -> str | None:
    """Why this Triton does not give the reference's bits on this GPU, if that is known."""
    if release(triton_version) >= ((3, 7) if platform == "hip" else (3, 8)):
        return None
    if platform == "hip":
        return "its square root on AMD GPUs does not scale denormal inputs; upgrade to Triton 3.7"
    if int(architecture) // 10 == 10 and "TRITON_PTXAS_BLACKWELL_PATH" not in os.environ:
        return (
            "its ptxas fuses multiplications with additions on this GPU; upgrade to Triton 3.8, "
            "or point TRITON_PTXAS_BLACKWELL_PATH at ptxas 13.4 or newer"
        )
    return None


def import_triton() -> Any:
    try:
        import triton
    except ImportError as error:
        raise UnavailableError(
            f"triton cannot be imported ({error}); pip install triton"
        ) from error
    if release(triton.__version__) < OLDEST_TRITON:
        raise UnavailableError(
            f"it needs Triton 3.6 or newer, not {triton.__version__}; upgrade to torch 2.10"
        )
    return triton


def load_triton(device: torch.device) -> Backend:
    triton = import_triton()
    # The interpreter follows the table's addresses on the host, so it cannot take GPU tensors.
    if device.type != ("cpu" if triton.knobs.runtime.interpret else "cuda"):
        raise UnavailableError("it takes GPU tensors, or CPU tensors under TRITON_INTERPRET=1")

    from fusedopt.backends.triton import grad_status, launcher

    with devices.guard(device):
        try:
            # A trial launch, with a workspace of zeros and no statistics.
            workspace, status = torch.zeros(2, 4, dtype=torch.float32, device=device)
            flags = dict(SKIP_NONFINITE=False, READS_FOUND_INF=False, SKIPS_SPIKES=False)
            launch = launcher.launcher(grad_status.grad_status, device, [1], 128, False, **flags)
            launch(workspace.data_ptr(), status.data_ptr(), 0, 0, 0, 0)
        except Exception as error:
            # Triton builds its launchers with the system's C compiler, and fails in many ways.
            raise UnavailableError(f"Triton cannot launch a kernel: {error!r}") from error
        if device.type == "cuda":
            target = triton.runtime.driver.active.get_current_target()
            warn_if_inexact(triton.__version__, target.backend, target.arch)
    return launcher.TritonBackend()


def warn_if_inexact(triton_version: str, platform: str, architecture: int | str) -> None:
    if reason := known_inexactness(triton_version, platform, architecture):
        warnings.warn(
            f"Triton {triton_version} may differ from the reference in the last bit: {reason}",
            stacklevel=2,
        )
