"""A number for each step that every rank keeps to itself, so that a number which nobody reads costs no message.

The ranks add up what they have kept whenever they meet anyway. One rank alone may need a sum before that, while the
others have gone on to anything at all. It then asks in the job's store, and a thread on each rank answers there.
"""

import atexit
import contextlib
import functools
import math
import os
import threading
from array import array
from collections import deque
from collections.abc import Callable

import torch
import torch.distributed as dist

from epochwise.ranks.control import LOST_CONTACT, ControlGroup, wait_until
from epochwise.ranks.deadlock import detector
from epochwise.ranks.in_step import StepChannel
from epochwise.ranks.waits import exchanging
from epochwise.utils.distributed import Progress
from epochwise.utils.messages import EpochwiseError

_IDLE_SECONDS = 0.2  # A rank looks for a question only after it has kept no number for this long.
_ASKED_SECONDS = 0.005
_CLOSING_SECONDS = 2.0


class _OwnNumbers:
    """This rank's numbers. One from a GPU is copied in the background, so that the host does not wait for it."""

    def __init__(self) -> None:
        self.count = 0
        self._arrived = array("d")
        self._copying: deque[tuple[torch.Tensor | float, float, torch.cuda.Event | None]] = deque()
        self._lock = threading.Lock()

    def add(self, value: torch.Tensor | float, factor: float) -> None:
        if isinstance(value, torch.Tensor) and value.is_cuda:
            copy = torch.empty_like(value, device="cpu", pin_memory=True).copy_(value, non_blocking=True)
            self._copying.append((copy, factor, torch.cuda.current_stream(value.device).record_event()))
        else:
            self._copying.append((float(value), factor, None))
        self.count += 1
        self.count_arrived()

    def count_arrived(self) -> int:
        with self._lock:
            while self._copying:
                value, factor, copied = self._copying[0]
                if copied is not None and not copied.query():
                    break
                self._arrived.append(float(value) * factor)
                self._copying.popleft()
            return len(self._arrived)

    def arrived(self) -> bytes:
        self.count_arrived()
        return self._arrived.tobytes()

    def wait(self) -> None:
        for *_, copied in self._copying.copy():
            if copied is not None:
                copied.synchronize()


class KeptNumbers:
    """The numbers from one meeting of the ranks to the next. End it with `add_up`, or else with `close`."""

    def __init__(self, control: ControlGroup, purpose: str) -> None:
        assert control.in_step is not None
        self._control = control
        self._purpose = purpose
        self._name = f"{control.in_step.label} kept after round {control.in_step.rounds}"  # the same on all ranks
        self._answers = [f"{self._name} by {rank}" for rank in range(control.ranks)]
        self._own = _OwnNumbers()
        self._everyone: torch.Tensor | None = None  # a row for each rank, once they have met
        self._answered = 0  # how many numbers this rank has put in the store
        self._begun = detector().begun
        self._pid = os.getpid()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._answer_when_asked, name="epochwise-answers", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def keep(self, value: torch.Tensor | float, factor: float) -> Callable[[], float]:
        """Keep `value * factor`. Returns a function for its sum over the ranks, which one rank alone may call."""
        index = self._own.count
        self._own.add(value, factor)
        self._begun[self._name] = self._own.count
        return functools.partial(self._sum, index)

    def add_up(self, channel: StepChannel) -> None:
        """Give every rank the numbers of all ranks. It waits for all ranks."""
        self._own.wait()
        own = torch.frombuffer(bytearray(self._own.arrived()), dtype=torch.float64)
        self._everyone = channel.gather(self._purpose, own)
        self.close()

    def close(self) -> None:
        """Stop answering. If the ranks could not add up, as after a failure, leave the numbers in the store."""
        if self._pid == os.getpid():
            atexit.unregister(self.close)
            self._closing.set()
            self._thread.join(2 * _CLOSING_SECONDS)
            self._begun.pop(self._name, None)

    def _sum(self, index: int) -> float:
        try:
            if self._everyone is None:
                self._ask(index)
            numbers = self._known(index)
        except dist.DistNetworkError as error:  # The rank that served the store has exited.
            raise EpochwiseError(LOST_CONTACT) from error
        assert numbers is not None
        return sum(numbers)

    def _ask(self, index: int) -> None:
        if self._pid != os.getpid():
            raise EpochwiseError(
                f"{self._purpose} must be read in a rank's own process, but this is one that was forked from it. Take "
                "float(...) of it before you start that process."
            )
        control = self._control
        control.has_asked = True
        control.store.set(self._name, "asked")
        with exchanging(f"to answer for {self._purpose}", self._name, Progress(tuple(control.members), index + 1)):
            wait_until(lambda: self._known(index) is not None, math.inf, lambda _: control.require_contact())

    def _known(self, index: int) -> list[float] | None:
        """Every rank's number, if all are known by now."""
        if self._everyone is not None:
            return self._everyone[:, index].tolist()
        if not self._control.store.check(self._answers):
            return None
        answers = [array("d", each) for each in self._control.store.multi_get(self._answers)]
        return [each[index] for each in answers] if all(len(each) > index for each in answers) else None

    def _answer_when_asked(self) -> None:
        with contextlib.suppress(RuntimeError):  # Without the store, there is nobody to answer.
            if self._wait_for_a_question():
                while not self._closing.wait(_ASKED_SECONDS):
                    self._answer()
            if self._everyone is None:
                wait_until(lambda: self._own.count_arrived() == self._own.count, _CLOSING_SECONDS)
                self._answer()

    def _wait_for_a_question(self) -> bool:
        """A rank that asks soon holds up the others, so one that is still making steps need not look."""
        count = 0
        while not self._closing.wait(_IDLE_SECONDS):
            if count == self._own.count and self._control.store.check([self._name]):
                return True
            count = self._own.count
        return False

    def _answer(self) -> None:
        if (count := self._own.count_arrived()) > self._answered:
            self._control.store.set(self._answers[self._control.rank], self._own.arrived())  # type: ignore[arg-type]
            self._answered = count
