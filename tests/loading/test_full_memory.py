"""A worker that finds no room in shared memory."""

import resource
import signal

import pytest
import torch
from monai.data import Dataset

from epochwise import EpochwiseError, prepare


def allow_only_small_files(worker):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))


def test_it_is_an_error_and_no_hang():
    dataset = Dataset(range(4), lambda number: torch.ones(2**18))
    loader = torch.utils.data.DataLoader(dataset, num_workers=1, worker_init_fn=allow_only_small_files, timeout=30)
    with pytest.raises(EpochwiseError, match=r"/dev/shm.*--shm-size"):
        list(prepare(loader))
