"""The trainer's handlers that validate. A checkpoint is taken just before each, so a stop need not wait for it."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from ignite.engine import Engine, Events

from epochwise.engines.adapter import control_of
from epochwise.engines.internals import handlers_on, is_due, owner_of, rerouted, skip
from epochwise.ranks.control import ControlGroup
from epochwise.resume.discovery import evaluators_run_by
from epochwise.saving.preemption import Preemption


class Validations:
    def __init__(self, trainer: Engine, control: ControlGroup, preemption: Preemption) -> None:
        self._trainer, self._control, self._preemption = trainer, control, preemption
        self._found: dict[str, dict[str, tuple[Any, list[Engine]]]] = {}  # by event, then by label
        for event in (Events.STARTED, Events.EPOCH_STARTED, Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED):
            found, numbers = self._found.setdefault(event.name, {}), Counter[str]()
            for handler, args in handlers_on(trainer, event):
                if evaluators := evaluators_run_by(handler, args, trainer):
                    owner = owner_of(handler)
                    numbers[name := getattr(owner, "__name__", type(owner).__name__)] += 1
                    found[f"{name} {numbers[name]}"] = handler, evaluators
        everyone = control.exchange([(event, label) for event, found in self._found.items() for label in found])
        self._shared = set.intersection(*map(set, everyone))  # saving takes all ranks

    def left_out(self, event: Any) -> AbstractContextManager[None]:
        """For an event that fires again after a resume."""
        done = [handler for handler, _ in self._found[event.name].values()]
        return rerouted(self._trainer, event, lambda handler: skip if any(handler is each for each in done) else None)

    def watched(
        self, event: Any, save: Callable[[str], None], start: str | None = None
    ) -> AbstractContextManager[None]:
        """For one firing. With `start`, the handlers before the one with that label have run already."""
        found = self._found[event.name]
        chosen = {id(found[label][0]): label for label in found if self._is_due(event, label)}
        order = [id(handler) for handler, _ in handlers_on(self._trainer, event)] if start in found else []
        done = order[: order.index(id(found[start or ""][0]))] if order else []
        if not chosen and not done:
            return contextlib.nullcontext()

        def choose(handler: Any) -> Callable[..., Any] | None:
            if id(handler) in done or (label := chosen.get(id(handler))) is None:
                return skip if id(handler) in done else None
            return functools.partial(self._run, functools.partial(save, label), *found[label])

        return rerouted(self._trainer, event, choose)

    def _is_due(self, event: Any, label: str) -> bool:
        """A handler on every iteration decides for itself when to validate, which cannot be known beforehand."""
        due = is_due(self._trainer, event, self._found[event.name][label][0])
        return (event.name, label) in self._shared and (event != Events.ITERATION_COMPLETED if due is None else due)

    def _run(self, save: Callable[[], None], handler: Any, evaluators: list[Engine], *args: Any, **kwargs: Any) -> None:
        save()
        with contextlib.ExitStack() as stack:
            for evaluator in evaluators:
                stack.enter_context(self._interruptible(evaluator))
            handler(*args, **kwargs)

    @contextlib.contextmanager
    def _interruptible(self, evaluator: Engine) -> Iterator[None]:
        def control() -> ControlGroup | None:
            own = self._control if self._control.ranks == 1 else control_of(evaluator)
            return own if own is not None and own.members == self._control.members else None

        def look() -> None:
            if (group := control()) is None:
                return
            if (number := self._preemption.heard()) and group.ranks > 1:
                group.store.set("preempted", "")
            if number or (group.ranks > 1 and group.store.check(["preempted"])):
                evaluator.should_terminate = "skip_completed"

        def leave() -> None:
            if (group := control()) is not None and (number := max(group.numbers(self._preemption.heard()))):
                self._preemption.exit(number)

        on = evaluator.add_event_handler
        with on(Events.ITERATION_COMPLETED, look), on(Events.TERMINATE, leave):
            yield
