"""Gives the simulated GPU the kernels that it can run.

The CUDA back end compiles and loads its libraries as on a real GPU. The simulator then ignores the
machine code. It runs the shim's build of the library's source, or else interprets the library's
PTX. Triton's kernels always run in the PTX interpreter.
"""

import ctypes
import functools
import itertools
import os
import struct

import wrapt

from tests.support.gpusim import runtime
from tests.support.ptx.machine import Machine
from tests.support.ptx.parser import parse

#: What interprets all PTX. A test may read its counters, or put a subclass in its place.
machine = Machine()

#: A launch's payload starts with the grid's two sizes, and a block's threads and shared bytes.
_SHAPE = struct.Struct("4I")

#: The engines whose libraries are interpreted even without GPUSIM_PTX=1.
_interpreted_engines = []


def install():
    wrapt.register_post_import_hook(_watch_libraries, "fusedopt.backends.native.cuda")


def interpreted(backend):
    """Have the PTX of this CUDA back end's libraries interpreted."""
    _interpreted_engines.append(backend._engine)
    return backend


def define(handle, name, ptx):
    """From now on, a launch of `handle` interprets the kernel called `name` in `ptx`."""
    kernel = parse(ptx)[name]()
    sizes = list(kernel.parameters.values())
    runtime.define_kernel(handle, sizes, functools.partial(_interpret, kernel, sizes))


def _watch_libraries(cuda):
    @wrapt.patch_function_wrapper(cuda.CudaLibrary, "__init__")
    def define_kernels(original, library, args, kwargs):
        original(*args, **kwargs)
        engine, _, contents = args
        ptx = cuda.nvrtc.member(contents, "ptx").decode()
        if engine in _interpreted_engines or os.environ.get("GPUSIM_PTX") == "1":
            for name in parse(ptx):
                define(library(name), name, ptx)
        else:
            source = cuda.nvrtc.member(contents, "source").decode()
            _define_from_shim({n: library(n) for n in parse(ptx)}, source)


def _define_from_shim(handles, source):
    # It imports fusedopt, which is still being imported when `install` runs.
    from tests.support import shim

    run, built = shim.threads().shim_run, ctypes.CDLL(str(shim.compiled(source)))
    run.restype = ctypes.c_bool
    for name, handle in handles.items():
        kernel = shim.Kernel.in_dll(built, f"shim_{name}")
        sizes = kernel.parameter_bytes[: kernel.parameters]
        runtime.define_kernel(handle, sizes, functools.partial(_run_in_shim, run, kernel, sizes))


def _unpacked(payload, sizes):
    ends = itertools.accumulate(sizes, initial=_SHAPE.size)
    return _SHAPE.unpack_from(payload), [payload[a:b] for a, b in itertools.pairwise(ends)]


def _run_in_shim(run, kernel, sizes, payload):
    shape, arguments = _unpacked(payload, sizes)
    pointers = (ctypes.c_char_p * len(arguments))(*arguments)
    assert run(ctypes.byref(kernel), pointers, *shape, False), f"a launch of the shape {shape}"


def _interpret(kernel, sizes, payload):
    (*grid, threads, _), arguments = _unpacked(payload, sizes)
    machine.launch(kernel, grid, threads, arguments)
