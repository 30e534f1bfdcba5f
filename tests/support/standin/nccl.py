"""The backend "standin_nccl". Like NCCL, it takes only device tensors, and not of every dtype. Gloo carries them."""

from collections import Counter

import torch
import torch.distributed as dist

NAME = "standin_nccl"
_UNSUPPORTED = (torch.int16, torch.uint16, torch.uint32)

collectives = Counter()  # by name: how many this process has run


def _on_host(tensors):
    for tensor in tensors:
        if not tensor.is_cuda:
            raise RuntimeError("No backend type associated with device type cpu")
        if tensor.dtype in _UNSUPPORTED:
            raise TypeError(f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}")
    return [torch.ops.standin.on_host(tensor.detach()) for tensor in tensors]


def _finished(name, work, result):
    collectives[name] += 1
    work.wait()
    future = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)


class Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    @property
    def group_name(self):
        return dist.distributed_c10d._world.pg_names[self]

    def getBackendName(self):
        return "nccl"

    def allreduce(self, tensors, options=None):
        work = self._gloo.allreduce(_on_host(tensors), options or dist.AllreduceOptions())
        return _finished("allreduce", work, tensors)

    def broadcast(self, tensors, options):
        return _finished("broadcast", self._gloo.broadcast(_on_host(tensors), options), tensors)

    def allgather(self, outputs, tensors, options=None):
        work = self._gloo.allgather([_on_host(each) for each in outputs], _on_host(tensors))
        return _finished("allgather", work, outputs[0])

    def barrier(self, opts=None):
        return _finished("barrier", self._gloo.barrier(), [])


dist.Backend.register_backend(NAME, Group, devices=["cuda"])
dist.Backend.default_device_backend_map["cuda"] = NAME  # for `init_process_group()` without a backend
dist.Logger.set_runtime_stats_and_log = lambda logger: None  # DDP's timer for CUDA is not in a CPU build.
