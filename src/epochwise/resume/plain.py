"""State as the types that `torch.load(weights_only=True)` accepts, and back."""

import functools
import inspect
import io
import re
from collections import OrderedDict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from ignite.handlers.param_scheduler import BaseParamScheduler
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from epochwise.utils.messages import summary
from epochwise.utils.walk import map_leaves

SCHEDULERS = (LRScheduler, ReduceLROnPlateau, BaseParamScheduler)
_TAG = "epochwise:"
_BASIC = (str, bytes, int, float, bool, type(None))


def to_plain(value: Any, *, lossy: bool = False) -> Any:
    """What is not known here is left as it is, or with `lossy` becomes None."""
    if type(value) in _BASIC:
        return value
    if isinstance(value, torch.Tensor):
        return value.as_tensor().detach() if hasattr(value, "as_tensor") else value.detach()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {_TAG: "array", "dtype": value.dtype.str, "value": value.tolist()}
    if isinstance(value, SCHEDULERS):  # a warm-up holds the scheduler that follows it
        return {_TAG: "scheduler", "value": to_plain(value.state_dict())}
    if isinstance(value, torch.optim.Optimizer | functools.partial | type) or inspect.isroutine(value):
        return {_TAG: "kept"}  # the new job has its own
    if isinstance(value, Mapping):
        items = ((str(key.value) if hasattr(key, "value") else key, each) for key, each in value.items())
        return {key: to_plain(each, lossy=lossy) for key, each in items}
    if isinstance(value, list | tuple | deque):
        return (tuple if isinstance(value, tuple) else list)(to_plain(each, lossy=lossy) for each in value)
    return None if lossy else value


def from_plain(saved: Any, current: Any = None) -> Any:
    """`current` is the same state as the new job has it. It supplies the objects and the kinds of container."""
    if isinstance(saved, dict) and _TAG in saved:
        if saved[_TAG] == "array":
            return np.array(saved["value"], saved["dtype"])
        if saved[_TAG] == "scheduler" and current is not None:
            current.load_state_dict(from_plain(saved["value"], current.state_dict()))
        return current
    if isinstance(saved, dict):
        known = current if isinstance(current, Mapping) else {}
        items = {key: from_plain(each, known.get(key)) for key, each in saved.items()}
        if type(current) in (dict, OrderedDict) or not isinstance(current, dict):
            return items
        twin = current.copy()  # such as a Counter
        twin.clear()
        dict.update(twin, items)
        return twin
    if isinstance(saved, list | tuple):
        others = list(current) if isinstance(current, list | tuple) and len(current) == len(saved) else []
        parts = [from_plain(each, other) for each, other in zip(saved, others or [None] * len(saved))]
        return deque(parts, current.maxlen) if isinstance(current, deque) else type(saved)(parts)
    return saved


def why_unloadable(state: Any) -> str | None:
    """Tensors are known to load, so they are not copied for the trial."""
    file = io.BytesIO()
    try:
        torch.save(map_leaves(state, lambda leaf: None if isinstance(leaf, torch.Tensor) else leaf), file)
        file.seek(0)
        torch.load(file, weights_only=True)
    except Exception as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        return f"it holds a {found[1]}" if found else summary(error)
    return None
