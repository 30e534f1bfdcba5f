"""What a rank's training thread is waiting for, as another thread of the same process can observe it."""

import contextlib
import dis
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from types import FrameType

import torch
import torch.distributed as dist

from epochwise.utils.code import is_library_file
from epochwise.utils.distributed import Progress, progress_of, users_groups

_OWN_FOLDER = str(Path(__file__).parents[1])
_DDP_MODULES = ("torch.autograd", "torch.nn.parallel.distributed")
# None of these can end on any rank before all ranks have begun it. A broadcast or a receive can.
_NEEDS_EVERY_RANK = ("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "barrier")


class Kind(Enum):
    EXCHANGE = "in an exchange of epochwise"
    LEFT = "gone from a loop, which the other ranks have yet to hear of"
    DDP = "in DDP's forward or backward pass"
    COLLECTIVE = "in a collective that needs every rank"
    SOME_RANKS = "in a call that may need only some ranks"


@dataclass(frozen=True)
class Wait:
    """One rank cannot go on before others have caught up with it."""

    kind: Kind
    what: str
    line: str  # of the user's code
    awaited: dict[str, Progress]  # by name: the groups that it may be waiting on
    begun: dict[str, int] = field(default_factory=dict)  # by name: the collectives that it has begun in each group
    activity: float = 0.0  # This changes while the thread computes.


_exchanges: dict[int, tuple[str, dict[str, Progress]]] = {}  # by thread


@contextlib.contextmanager
def exchanging(what: str, group: str, progress: Progress) -> Iterator[None]:
    """Around a wait in one of our own groups."""
    _exchanges[threading.get_ident()] = what, {group: progress}
    try:
        yield
    finally:
        del _exchanges[threading.get_ident()]


def place_of(thread: int) -> object:
    """Something cheap that stays the same while the thread waits."""
    frame = sys._current_frames().get(thread)
    return _exchanges.get(thread) or (frame and (frame.f_code, frame.f_lasti))


def wait_of(thread: int, device: int | None) -> Wait | None:
    """None if the thread is not seen to wait for another rank. `device` is its GPU, if it uses one."""
    frame = sys._current_frames().get(thread)
    if frame is None:
        return None
    if (exchange := _exchanges.get(thread)) is not None:
        return Wait(Kind.EXCHANGE, f"waiting for the other ranks {exchange[0]}", users_line(frame), exchange[1])
    module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
    groups = users_groups()
    if module.startswith(_DDP_MODULES):
        kind, what = Kind.DDP, "DDP, which averages gradients and shares buffers"
    elif module.startswith("torch.distributed."):
        kind = Kind.COLLECTIVE if function.startswith(_NEEDS_EVERY_RANK) else Kind.SOME_RANKS
        what = f"torch.distributed.{function}"
        groups = _groups_of_call(frame) or groups
    elif _calls_compiled_wait(frame):
        kind, what = Kind.SOME_RANKS, "a wait for a collective"
    elif device is not None and not torch.cuda.default_stream(device).query():
        # NCCL blocks the GPU and not the thread, which stops at whichever line next needs a result.
        awaited = progress_of(groups, backend="nccl")
        return Wait(Kind.DDP, "stuck behind a collective that NCCL cannot finish", users_line(frame), awaited)
    else:
        return None
    return Wait(kind, f"stuck in {what}", users_line(frame), progress_of(groups), activity=_cpu_seconds(thread))


def users_line(frame: FrameType) -> str:
    """The innermost line of a stack that belongs to no library."""
    stack = traceback.extract_stack(frame)
    users = [each for each in stack if not (is_library_file(each.filename) or each.filename.startswith(_OWN_FOLDER))]
    entry = (users or stack)[-1]
    return f"{entry.filename}:{entry.lineno}" + (f" ({entry.line})" if entry.line else "")


def _groups_of_call(frame: FrameType) -> list[dist.ProcessGroup]:
    group = frame.f_locals.get("group")
    return [group] if isinstance(group, dist.ProcessGroup) else []


def _calls_compiled_wait(frame: FrameType) -> bool:
    """Whether the innermost frame is in `x.wait()`. The waits of threads and processes have frames of their own."""
    done = [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti]
    operands = [each for each in done if "CALL" not in each.opname]
    return bool(operands) and operands[-1] is not done[-1] and operands[-1].argval == "wait"


def _cpu_seconds(thread: int) -> float:
    """To a tenth of a second, because a blocked thread still uses a little time on signals."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return 0.0
    return round(time.clock_gettime(time.pthread_getcpuclockid(thread)), 1)
