"""Brings a batch to its device, and runs its plans there.

On a GPU that happens on a stream of its own, while the step before runs. The step's stream waits for it only when the
batch is handed over, and the host waits only if a trace needs a number that was measured there.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from epochwise.plan.execute import Notes, Shipment
from epochwise.utils.messages import EpochwiseError
from epochwise.utils.tensors import plain, with_meta
from epochwise.utils.walk import leaves_of, map_leaves


def deliver(batch: object, device: torch.device | None) -> tuple[object, Callable[[], None]]:
    """The batch on its device, and a function to call before its first use.

    Without a device, only the shipments that a transform such as `ToDeviced` has asked for are unpacked.
    """
    target = device or next((each.device for each in leaves_of(batch) if type(each) is Shipment), None)
    if target is None:
        return batch, lambda: None
    notes: Notes = []
    made: list[torch.Tensor] = []

    def moved(leaf: Any) -> object:
        if type(leaf) is Shipment:
            result = leaf.unpack(notes)
        elif device is None:
            return leaf
        elif isinstance(leaf, torch.Tensor):
            if not (values := plain(leaf)).is_cpu or device.type == "cpu":
                elsewhere.append(leaf)
                return leaf
            result = with_meta(values.to(device, non_blocking=True), leaf)
        else:
            return leaf
        made.append(plain(result))
        return result

    elsewhere: list[torch.Tensor] = []
    side = _side_stream(device) if device is not None and device.type == "cuda" else None
    try:
        with torch.cuda.stream(side) if side is not None else contextlib.nullcontext():
            batch = map_leaves(batch, moved)
        if any(plain(each).device != target for each in elsewhere):
            batch = map_leaves(batch, lambda each: each.to(target) if isinstance(each, torch.Tensor) else each)
    except torch.OutOfMemoryError as error:
        raise EpochwiseError(
            f"With device={str(target)!r}, the next batches and the work on them need memory beside the step's, but "
            "the device has none left. Use a smaller batch, crop before you resample, or leave out device=."
        ) from error
    done = (side or torch.cuda.current_stream(target)).record_event() if target.type == "cuda" else None

    def arrive() -> None:
        if done is not None:
            stream = torch.cuda.current_stream(target)
            stream.wait_event(done)
            for tensor in made:  # Otherwise the next batch could get this memory while the step still reads it.
                tensor.record_stream(stream)
            if notes:
                done.synchronize()
        made.clear()
        while notes:
            notes.pop()()

    return batch, arrive


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
