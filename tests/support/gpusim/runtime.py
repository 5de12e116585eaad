"""Loads the simulated CUDA runtime, and runs the jobs that its streams hand back to Python."""

import atexit
import contextlib
import ctypes
import functools
import gc
import itertools
import os
import sys
import threading
import traceback
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_void_p

from tests.support import gpusim

#: The functions that queued work will call, by number. A kernel's function is called at each
#: launch, and a captured one at each replay. Those in `_single_use` are forgotten once run.
_jobs, _single_use, _numbers = {}, set(), itertools.count(1)


class Counts(ctypes.Structure):
    """The kernels that have been queued, and the calls in which the host waited for a device.

    torch's own operations are not kernels here.
    """

    _fields_ = [("kernels", c_int64), ("waits", c_int64)]


@functools.cache
def library():
    """Call this before importing torch, which then finds a library of the name that it wants."""
    loaded = ctypes.CDLL(os.environ[gpusim.RUNTIME], ctypes.RTLD_GLOBAL)
    ctypes.CDLL(os.environ[gpusim.DRIVER], ctypes.RTLD_GLOBAL)
    loaded.cudaGetErrorString.restype = c_char_p
    loaded.gpusim_counts.restype = POINTER(Counts)
    loaded.gpusim_reachable.restype, loaded.gpusim_reachable.argtypes = c_void_p, [c_void_p]
    loaded.gpusim_enqueue_job.argtypes = [c_int64, c_int, c_void_p, POINTER(c_bool)]
    loaded.gpusim_define_kernel.argtypes = [c_void_p, c_int64, POINTER(c_int), c_int]
    loaded.gpusim_finish.argtypes = [c_int, c_void_p]
    return loaded


def start():
    """Start the thread that does the devices' work.

    Being a thread of its own, it has none of the caller's dispatch modes, autograd state, tracing
    or signals.
    """
    library().gpusim_connect(_run_job)
    is_eager = os.environ.get("GPUSIM_EAGER") == "1"
    devices = threading.Thread(target=library().gpusim_run_devices, args=[is_eager], daemon=True)
    devices.start()
    atexit.register(_stop)


def _stop():
    library().gpusim_stop()
    try:
        raise_failures()
    except RuntimeError as error:
        # Otherwise a script that never waited for the failed work would seem to have succeeded.
        print(error, file=sys.stderr)
        sys.stdout.flush()
        os._exit(1)


def counts():
    """A live view of the `Counts`."""
    return library().gpusim_counts().contents


def reachable(address):
    """An address at which the host can use the device memory at `address`."""
    return library().gpusim_reachable(address)


def enqueue(job, device_index, stream):
    """Have the stream with this handle call `job()` in its turn."""
    number, is_captured = next(_numbers), c_bool()
    _jobs[number] = job
    _single_use.add(number)
    _check(library().gpusim_enqueue_job(number, device_index, stream, is_captured))
    if is_captured:
        _single_use.remove(number)
    raise_failures()


def finish(device_index, stream):
    """Wait for the stream with this handle, unseen by torch and by the `Counts`."""
    library().gpusim_finish(device_index, stream)
    raise_failures()


def define_kernel(handle, parameter_bytes, job):
    """Have each launch of `handle` queue `job(payload)`. launches.cpp says what the payload is."""
    _jobs[number := next(_numbers)] = job
    sizes = (c_int * len(parameter_bytes))(*parameter_bytes)
    library().gpusim_define_kernel(handle, number, sizes, len(sizes))


def raise_failures():
    """As on a GPU, an error in queued work is reported by some later call."""
    if gpusim.is_active():
        _check(library().gpusim_result_of_work())


def _check(status):
    if status:
        raise RuntimeError(f"CUDA error: {library().cudaGetErrorString(status).decode()}")


@contextlib.contextmanager
def _called_from_the_runtime():
    """Keeps an exception for `raise_failures`, since none can pass through C++.

    It also holds off the garbage collector. Freeing a CUDA tensor takes the lock of torch's
    allocator, and a thread may hold that lock while it waits for this very job.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    except Exception:
        library().gpusim_note_failure(traceback.format_exc().encode())
    finally:
        if was_collecting:
            gc.enable()


@ctypes.CFUNCTYPE(None, c_int64, c_void_p, c_int64)
def _run_job(number, payload, payload_bytes):
    with _called_from_the_runtime():
        job = _jobs[number]
        if number in _single_use:
            _single_use.remove(number)
            del _jobs[number]
        job(ctypes.string_at(payload, payload_bytes)) if payload else job()
