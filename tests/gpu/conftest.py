"""The device tests. Each job runs in processes of its own, so this one never starts CUDA or loads the stand-in."""

import os

import pytest

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Asking in the usual way would spoil CUDA for forked ranks.

import torch

from support import gpus, ranks

if gpus.IS_REAL:
    ranks.preload("support.warm_gpu")
elif torch.version.cuda is None:
    ranks.preload("support.standin", "support.warm_gpu")
else:
    raise pytest.UsageError(
        f"The device tests need a GPU, or else a CPU build of torch for the stand-in, but torch {torch.__version__} is "
        "built for CUDA and finds no GPU. Install the CPU build of the same version."
    )


def pytest_terminal_summary(terminalreporter):
    real = f"real CUDA, with {torch.cuda.device_count()} GPU(s)"
    terminalreporter.write_line(f"The device tests ran on {real if gpus.IS_REAL else 'the stand-in for CUDA'}.")
