"""What a rank's training thread is waiting for, as another thread of the same process can observe it."""

import contextlib
import dis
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
from epochwise.utils.distributed import Progress, Sum, progress_of, users_groups
from epochwise.utils.frames import frame_of

_OWN_FOLDER = str(Path(__file__).parents[1])
_CALLS_MODULE = "torch.distributed.distributed_c10d"
_NEW_GROUPS = "new groups"  # Torch numbers these as a group numbers its collectives.
# None of these can end on any rank before all ranks have begun it. A broadcast or a receive can.
_NEEDS_EVERY_RANK = ("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "barrier")
_COLLECTIVES = (*_NEEDS_EVERY_RANK, "broadcast", "gather", "reduce", "scatter")


class Kind(Enum):
    EXCHANGE = "in an exchange of epochwise"
    LEFT = "gone from a loop, which the other ranks have yet to hear of"
    DDP = "in DDP's backward pass"
    DDP_FORWARD = "in DDP's forward pass, whose broadcast may need only some ranks"
    COLLECTIVE = "in a collective that needs every rank"
    SOME_RANKS = "in a call that may need only some ranks"


@dataclass(frozen=True)
class Wait:
    """A wait of one rank, which cannot go on before other ranks have caught up with it."""

    kind: Kind
    what: str
    line: str  # of the user's code
    awaited: dict[str, Progress]  # by name: the groups that it may be waiting on
    begun: dict[str, int] = field(default_factory=dict)  # by name: the collectives that it has begun in each group
    activity: float = 0.0  # the thread's CPU time, which changes while it computes
    is_own_call: bool = False  # whether it waits for the collective that `what` names, which all must call
    sums: tuple[Sum, ...] = ()  # Its latest all-reduces. They are looked up only once all ranks are stuck.


_exchanges: dict[int, tuple[str, dict[str, Progress]]] = {}  # by thread


@contextlib.contextmanager
def exchanging(what: str, group: str, progress: Progress) -> Iterator[None]:
    """Wrap a wait in one of epochwise's own groups, so that the deadlock detector sees it."""
    _exchanges[threading.get_ident()] = what, {group: progress}
    try:
        yield
    finally:
        del _exchanges[threading.get_ident()]


def place_of(thread: int) -> object:
    """A value that is cheap to get, and stays the same while the thread waits."""
    frame = frame_of(thread)
    return _exchanges.get(thread) or (frame and (frame.f_code, frame.f_lasti))


def wait_of(thread: int, device: int | None) -> Wait | None:
    """What the thread waits for, or None if it is not seen to wait for a rank. `device` is its GPU, if it uses one."""
    frame = frame_of(thread)
    if frame is None:
        return None
    if (exchange := _exchanges.get(thread)) is not None:
        return Wait(Kind.EXCHANGE, f"waiting for the other ranks {exchange[0]}", users_line(frame), exchange[1])
    while frame.f_globals.get("__name__") == "torch._ops" and frame.f_back is not None:
        frame = frame.f_back  # A functional collective waits inside an operator.
    module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
    groups, is_own_call = users_groups(), False
    if module == _CALLS_MODULE and (awaited := _group_being_made(frame)):
        return Wait(Kind.COLLECTIVE, "stuck in torch.distributed.new_group", users_line(frame), awaited)
    if module.startswith(("torch.autograd", "torch.nn.parallel.distributed")):
        kind = Kind.DDP if module.startswith("torch.autograd") else Kind.DDP_FORWARD
        what, is_own_call = "DDP, which averages gradients and shares buffers", True
    elif module.startswith("torch.distributed."):
        kind = Kind.COLLECTIVE if function.startswith(_NEEDS_EVERY_RANK) else Kind.SOME_RANKS
        what = f"torch.distributed.{function}"
        groups = _groups_of_call(frame) or groups
        is_own_call = module == _CALLS_MODULE and function.startswith(_COLLECTIVES)
    elif _calls_compiled_wait(frame):
        kind, what = Kind.SOME_RANKS, "a wait for a collective"
    elif device is not None and not torch.cuda.default_stream(device).query():
        # NCCL blocks the GPU and not the thread, which stops at whichever line next needs a result.
        awaited = progress_of(groups, backend="nccl")
        return Wait(Kind.DDP, "stuck behind a collective that NCCL cannot finish", users_line(frame), awaited)
    else:
        return None
    awaited, activity = progress_of(groups), _cpu_seconds(thread)
    return Wait(kind, f"stuck in {what}", users_line(frame), awaited, activity=activity, is_own_call=is_own_call)


def users_counts() -> dict[str, int]:
    """By name: the collectives that this rank has begun in each of the user's groups, and the groups made."""
    counts = {name: each.begun for name, each in progress_of(users_groups()).items()}
    return counts | {_NEW_GROUPS: dist.distributed_c10d._world.group_count}


def users_line(frame: FrameType) -> str:
    """The innermost line of a stack that belongs to no library."""
    stack = traceback.extract_stack(frame)
    users = [each for each in stack if not (is_library_file(each.filename) or each.filename.startswith(_OWN_FOLDER))]
    entry = (users or stack)[-1]
    return f"{entry.filename}:{entry.lineno}" + (f" ({entry.line})" if entry.line else "")


def _groups_of_call(frame: FrameType) -> list[dist.ProcessGroup]:
    group = frame.f_locals.get("group", ())
    if group is None and frame.f_globals["__name__"] == _CALLS_MODULE:
        group = dist.group.WORLD
    return [group] if isinstance(group, dist.ProcessGroup) else []


def _group_being_made(frame: FrameType) -> dict[str, Progress]:
    """What the frame waits for, if it is in `new_group`.

    A group that only its members make has no number to compare.
    """
    if frame.f_code.co_name != "_new_process_group_helper":
        return {}
    name = frame.f_locals.get("group_name")
    members = frame.f_locals.get("global_ranks_in_group")
    if not members or name != str(dist.distributed_c10d._world.group_count - 1):
        return {}
    return {_NEW_GROUPS: Progress(tuple(members), int(name) + 1)}


def _calls_compiled_wait(frame: FrameType) -> bool:
    """Whether the frame is in a compiled `x.wait()`.

    The waits of threads and processes are Python, and do not count.
    """
    done = [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti]
    operands = [each for each in done if "CALL" not in each.opname]
    return bool(operands) and operands[-1] is not done[-1] and operands[-1].argval == "wait"


def _cpu_seconds(thread: int) -> float:
    """The thread's CPU time, rounded to a tenth of a second, as a blocked thread still uses a little on signals."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return 0.0
    return round(time.clock_gettime(time.pthread_getcpuclockid(thread)), 1)
