"""Pinned memory of exact sizes. torch's own allocator would round each block up to a power of 2."""

from __future__ import annotations

import contextlib
import math
import mmap
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from fusedopt import devices
from fusedopt.state.offload import ring

HOST = torch.device("cpu")
#: cudaHostRegisterPortable, with which the memory counts as pinned for every device.
_PORTABLE = 1

#: The address of each `_Block`.
_addresses: set[int] = set()


class _Block(mmap.mmap):
    """Whole pages, since CUDA cannot pin two blocks that share one.

    They are mapped as shared memory, so that forking a DataLoader's workers never copies them.
    """

    address, is_pinned = 0, False
    gpu: torch.device

    def __del__(self) -> None:
        # When Python exits, CUDA may be gone already, and the memory goes with the process.
        if not sys.is_finalizing():
            _addresses.discard(self.address)
            # A forked child has no use of CUDA.
            if torch.cuda.is_initialized():
                ring.finish_copies()
                if self.is_pinned:
                    with devices.guard(self.gpu):
                        torch.cuda.cudart().cudaHostUnregister(self.address)


def empty(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, gpu: torch.device
) -> Tensor:
    """A dense tensor on the host, for copies to and from `gpu`."""
    tensor, nbytes = torch.empty(0, dtype=dtype, device=HOST), math.prod(shape) * dtype.itemsize
    if not nbytes:
        return tensor.new_empty_strided(shape, strides)
    require(nbytes)
    try:
        block = _Block(-1, nbytes)
    except OSError as error:
        raise MemoryError(
            f"offloading cannot map more of the host's memory, after {len(_addresses):,} tensors. "
            "If that is close to the system's vm.max_map_count, raise that limit"
        ) from error
    storage = torch.frombuffer(block, dtype=torch.uint8).untyped_storage()
    block.address, block.gpu = storage.data_ptr(), gpu
    _addresses.add(block.address)
    with devices.guard(gpu):
        block.is_pinned = _pin(block.address, nbytes, gpu)
    return tensor.set_(storage, 0, shape, strides)


def is_ours(tensor: Tensor) -> bool:
    """Whether `empty` made this tensor. Only such a tensor outlives the copies queued for it."""
    return devices.is_host(tensor.device) and (
        tensor.data_ptr() in _addresses or not tensor.numel()
    )


def require(nbytes: int) -> None:
    """Raise unless the host has this much to spare. Pinning more would get the process killed."""
    if nbytes and nbytes > (available := _available()):
        raise MemoryError(
            f"offloading needs {nbytes / 2**30:.2f} GiB more of the host's memory, and only "
            f"{available / 2**30:.2f} GiB are available. Offload fewer groups, or make the state "
            'smaller with state_dtype="8bit" and master_weights=False'
        )


def _available(root: Path = Path("/")) -> int:
    """What the machine has to spare, or less under the limit of a container or a Slurm job."""
    spare = [1024 * _entry(root / "proc/meminfo", "MemAvailable:")]
    for own in re.findall(r"^0::/(.*)", (root / "proc/self/cgroup").read_text(), re.MULTILINE):
        for group in (root / "sys/fs/cgroup" / each for each in (own, *Path(own).parents)):
            if (file := group / "memory.max").exists() and "max" not in (limit := file.read_text()):
                # The kernel drops cached files before it kills a process.
                cached = sum(_entry(group / "memory.stat", f"{a}active_file") for a in ("", "in"))
                spare.append(int(limit) - int((group / "memory.current").read_text()) + cached)
    return min(spare)


def _entry(file: Path, name: str) -> int:
    words = file.read_text().split()
    return int(words[words.index(name) + 1])


def _pin(address: int, nbytes: int, gpu: torch.device) -> bool:
    runtime = torch.cuda.cudart()
    if (
        status := runtime.cudaHostRegister(address, nbytes, _PORTABLE)
    ) == runtime.cudaError.success:
        return True
    # CUDA keeps the error for the check after the next kernel, so this kernel takes it.
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device=gpu)
    warnings.warn(
        f"the host's memory cannot be pinned ({runtime.cudaGetErrorString(status)}), so offloading "
        "uses pageable memory. The results are the same, but the host waits for every copy",
        stacklevel=1,
    )
    return False
