"""The key-value store behind the job's process group: a way for ranks to meet that is no collective."""

import os
from typing import Any

import torch.distributed as dist


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def job_store() -> Any:
    """Epochwise's corner of the default group's store."""
    # torchrun keeps one store across restarts, with the keys of the attempts before.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"epochwise/{attempt}", default_store())
