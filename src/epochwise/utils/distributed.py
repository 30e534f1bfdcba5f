"""The key-value store behind the job's process group: a way for ranks to meet that is no collective."""

from typing import Any

import torch.distributed as dist


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def job_store() -> Any:
    """Epochwise's corner of the default group's store."""
    return dist.PrefixStore("epochwise", default_store())
