"""The base of the back ends whose kernels find their tensors through tables of addresses."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from fusedopt._torch import local
from fusedopt.backends.tables.batch import TableBatch
from fusedopt.backends.tables.builder import element_row
from fusedopt.backends.tables.offload import OffloadedBatch
from fusedopt.lang.program import Program
from fusedopt.plan.backend import Backend, LoweredBatch, UnavailableError
from fusedopt.plan.batch import Batch
from fusedopt.plan.params import ParamInfo
from fusedopt.state.formats import ParamFormat
from fusedopt.state.layout import address_of
from fusedopt.state.offload.memory import HOST


class TableBackend(Backend):
    def prepare(self, program: Program, param_format: ParamFormat, numel: int) -> None:
        if param_format.tensors["param"].numbers.dtype in (torch.float64, torch.complex128):
            raise UnavailableError("its kernels do not compute in float64")

    def admit(self, info: ParamInfo, tensors: Mapping[str, Tensor], name: str) -> ParamInfo:
        for key, wanted in info.key.format.tensors.items():
            if key in tensors and key not in info.staged:
                size = wanted.numbers.dtype.to_real().itemsize
                nbytes = wanted.extent.numel(info.shard.shape) * size
                device = HOST if key in info.key.offloaded else wanted.device
                # This call only checks the tensor. Each step's inputs supply the address.
                address_of(local(tensors[key]), device, f"{key!r} of {name}", nbytes)
        return info._replace(row=element_row(info))

    def lower(self, batch: Batch) -> LoweredBatch:
        return (OffloadedBatch if batch.key.offloaded else TableBatch)(batch)
