"""Runs a function on each rank of a world. The processes are kept for the next test."""

import atexit
import datetime
import multiprocessing.connection
import os
import pickle
import tempfile
import traceback
import warnings

import torch
from torch import distributed

from tests.support.bits import parameters_of
from tests.support.gpusim import runtime
from tests.support.targets import Target

_PATIENCE = 240
_worlds = {}

#: The one world that sees GPUs. The others have only gloo.
NCCL = "nccl"


def _serve(world, rank, size, store, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    if world == NCCL:
        # Ranks may share a GPU if NCCL takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(rank % torch.cuda.device_count())
    else:
        os.environ.update(CUDA_VISIBLE_DEVICES="")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=_PATIENCE)
    backend = "cpu:gloo,cuda:nccl" if world == NCCL else "gloo"
    distributed.init_process_group(backend, f"file://{store}", timeout, size, rank)
    while True:
        function, args = pickle.loads(pipe.recv_bytes())
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", module="fusedopt")
                answer = True, function(*args)
            runtime.raise_failures()
        except BaseException:
            answer = False, traceback.format_exc()
        # Plain pickle: multiprocessing's own would share the tensors' memory.
        pipe.send_bytes(pickle.dumps(answer))


class _World:
    def __init__(self, size, name):
        context, self._folder = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
        self.pipes, self._processes = [], []
        for rank in range(size):
            near, far = context.Pipe()
            args = name, rank, size, f"{self._folder.name}/store", far
            self._processes.append(context.Process(target=_serve, args=args, daemon=True))
            self._processes[-1].start()
            self.pipes.append(near)
        atexit.register(self.end)

    def end(self):
        for process in self._processes:
            process.kill()
        self._folder.cleanup()


def on_ranks(size, function, *args, world="shared"):
    """What `function(*args)` returns on each rank. Another `world` has processes of its own.

    If an argument is a GPU's target, the world is `NCCL`.
    """
    if any(isinstance(argument, Target) and argument.on_gpu for argument in args):
        world = NCCL
    key = size, world
    if key not in _worlds:
        _worlds[key] = _World(size, world)
    pipes, results = _worlds[key].pipes, {}
    for pipe in pipes:
        pipe.send_bytes(pickle.dumps((function, args)))
    try:
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, _PATIENCE)
            assert ready, "some ranks hang"
            for pipe in ready:
                succeeded, results[pipe] = pickle.loads(pipe.recv_bytes())
                assert succeeded, f"on rank {pipes.index(pipe)}:\n{results[pipe]}"
    except BaseException:
        _worlds.pop(key).end()
        raise
    return [results[pipe] for pipe in pipes]


def whole(tensor):
    """Collectives take no int16, as which a split master is kept."""
    if not hasattr(tensor, "full_tensor"):
        return tensor
    return (
        tensor.int().full_tensor().short() if tensor.dtype == torch.int16 else tensor.full_tensor()
    )


def shards_of(optimizer):
    """Copies of this rank's part of every parameter and of all state, by name."""
    tensors = {
        f"{key} {index}": getattr(value, "_local_tensor", value)
        for index, param in enumerate(parameters_of(optimizer))
        for key, value in {"param": param, **optimizer.state.get(param, {})}.items()
    }
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}
