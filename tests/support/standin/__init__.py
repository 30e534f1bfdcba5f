"""The stand-in for CUDA. It gives a CPU build of torch two `cuda` devices and a backend like NCCL.

Import it before torch. Its tensors are plain tensors on `cuda:0` and `cuda:1`, so the product's own CUDA branches run.

It has:   an error for mixed devices, for `.numpy()` and for use after a fork; autograd; CUDA's rules for autocast;
          `GradScaler`; a generator for each device; pinned memory; DDP; a count of the host's waits for the device.
It lacks: asynchrony and streams; cuDNN; real speeds; a limit on memory; reduce-scatter, and so FSDP2.

What passes on it has still not run on a GPU.

    device.h        the devices, their memory and pinned memory
    kernels.cpp     runs each operator's CPU kernel on device tensors
    library.py      compiles and loads those two
    operators.py    the operators whose CPU kernels differ from CUDA's
    torch_cuda.py   the functions of `torch.cuda`
    nccl.py         the backend "standin_nccl"
    waits.py        counts the host's waits
"""

from support.standin import library  # noqa: I001 (It must be loaded before anything imports torch.)
from support.standin import nccl, operators, torch_cuda, waits

__all__ = ["library", "nccl", "operators", "torch_cuda", "waits"]
