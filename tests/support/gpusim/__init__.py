"""Two simulated GPUs under the published CUDA build of torch. See README.md.

`make simulate` starts Python with them, and that process's children inherit them.

    __main__.py     builds the simulator, and starts Python in its environment
    startup/        switches it on in each process, before torch is imported
    runtime/        CUDA's runtime, in C++: memory, streams, events, graphs and launches
    runtime.py      loads that library, and runs the work that it hands back to Python
    operations.py   torch's CUDA operations, carried out by its CPU ones
    collectives.py  NCCL's collectives, carried out by gloo
    kernels.py      fusedopt's kernels: the shim's build of csrc/cuda, and any compiler's PTX
"""

import os

#: The variables in which __main__.py passes on the libraries that it has built.
RUNTIME, DRIVER = "GPUSIM_RUNTIME", "GPUSIM_DRIVER"


def is_active():
    """Whether this process's GPUs are simulated."""
    return RUNTIME in os.environ
