"""Finds the trainer's handlers that validate, and saves before each, so that a stop need not wait for a validation.

A handler counts as validating once it has been seen to run another engine. One that merely refers to another engine may
get a checkpoint that was not needed, but it is never skipped.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from ignite.engine import Engine, Events
from ignite.handlers import EpochOutputStore
from ignite.metrics import Metric
from monai.handlers import ValidationHandler

from epochwise.engines.adapter import control_of
from epochwise.engines.internals import handlers_on, is_due, owner_of, rerouted, skip
from epochwise.ranks.control import ControlGroup
from epochwise.resume.discovery import engines_reached_by
from epochwise.resume.records import SAVERS
from epochwise.saving.preemption import Preemption


def labelled(handlers: Iterable[Any]) -> dict[str, Any]:
    """The handlers under labels that are the same in each start of the job, such as "validate 1"."""
    numbers, found = Counter[str](), {}
    for handler in handlers:
        owner = owner_of(handler)
        name = getattr(owner, "__name__", type(owner).__name__)
        numbers[name] += 1
        found[f"{name} {numbers[name]}"] = handler
    return found


def surely_validates(handler: Any) -> bool:
    owner, function = owner_of(handler), getattr(handler, "__wrapped__", handler)
    return isinstance(owner, ValidationHandler) or (isinstance(owner, Engine) and function == owner.run)


@contextlib.contextmanager
def observing(engines: Iterable[Engine]) -> Iterator[list[Engine]]:
    """Yield a list, to which each of these engines is added when it starts to run."""
    started: list[Engine] = []

    def note(engine: Engine) -> None:
        started.append(engine)

    with contextlib.ExitStack() as stack:
        for engine in engines:
            stack.enter_context(engine.add_event_handler(Events.STARTED, note))
        yield started


@dataclass
class Candidate:
    """A handler that can reach another engine, and so may validate."""

    handler: Any
    engines: list[Engine]
    # Whether metrics run after it. They need the real batch and output, which no checkpoint has.
    has_metrics_after: bool
    validates: bool | None  # None until it has run


class Validations:
    def __init__(self, trainer: Engine, control: ControlGroup, preemption: Preemption) -> None:
        self._trainer = trainer
        self._control = control
        self._preemption = preemption
        events = (Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED)
        self.candidates = {event.name: self._candidates_on(event) for event in events}  # by event, then by label
        own = [
            (event, label)
            for event, found in self.candidates.items()
            for label, each in found.items()
            if event == Events.EPOCH_COMPLETED.name or not each.has_metrics_after
        ]
        # Saving is a collective, so it is done only before the handlers that all ranks have.
        self._shared = set.intersection(*map(set, control.exchange(own)))

    def watched(
        self, event: Any, save: Callable[[str], None], start: str | None = None
    ) -> AbstractContextManager[None]:
        """Wrap one firing of `event`, and call `save` before each handler that may validate.

        With `start`, the handlers before the one with that label are skipped, as they ran before the checkpoint.
        """
        found = self.candidates[event.name]
        chosen = {id(found[label].handler): label for label in found if self._is_due(event, label)}
        order = [id(handler) for handler, _ in handlers_on(self._trainer, event)] if start in found else []
        done = order[: order.index(id(found[start or ""].handler))] if order else []
        if not chosen and not done:
            return contextlib.nullcontext()

        def choose(handler: Any) -> Callable[..., Any] | None:
            if id(handler) in done:
                return skip
            label = chosen.get(id(handler))
            return None if label is None else functools.partial(self._run, event, label, save)

        return rerouted(self._trainer, event, choose)

    @contextlib.contextmanager
    def interruptible(self, evaluators: Iterable[Engine]) -> Iterator[None]:
        """Inside the block, a signal ends the job as soon as one of these evaluators has finished its batch."""
        with contextlib.ExitStack() as stack:
            for evaluator in evaluators:
                stack.enter_context(self._interruptible(evaluator))
            yield

    def _candidates_on(self, event: Any) -> dict[str, Candidate]:
        entries, found = handlers_on(self._trainer, event), {}
        reads_batch = [isinstance(owner_of(each), (Metric, EpochOutputStore, *SAVERS)) for each, _ in entries]
        for index, (handler, args) in enumerate(entries):
            if engines := engines_reached_by(handler, args, self._trainer):
                validates = surely_validates(handler) or None
                found[id(handler)] = Candidate(handler, engines, any(reads_batch[index + 1 :]), validates)
        return {label: found[id(each)] for label, each in labelled(each.handler for each in found.values()).items()}

    def _is_due(self, event: Any, label: str) -> bool:
        """Whether to watch this handler now.

        One that runs on every iteration is not watched: it decides for itself when to validate, which cannot be known.
        """
        due = is_due(self._trainer, event, self.candidates[event.name][label].handler)
        return (event.name, label) in self._shared and (event != Events.ITERATION_COMPLETED if due is None else due)

    def _run(self, event: Any, label: str, save: Callable[[str], None], /, *args: Any, **kwargs: Any) -> None:
        candidate = self.candidates[event.name][label]
        saves = any(self._control.numbers(self._may_validate(event, candidate)))
        if saves:
            save(label)
        with self.interruptible(candidate.engines if saves else ()), observing(candidate.engines) as started:
            candidate.handler(*args, **kwargs)
        candidate.validates = candidate.validates or bool(started)

    def _may_validate(self, event: Any, candidate: Candidate) -> bool:
        if candidate.validates is not False:
            return True
        # It may validate only every few epochs. That stays likely until some handler has been seen to validate.
        none_is_known = not any(each.validates for found in self.candidates.values() for each in found.values())
        return event == Events.EPOCH_COMPLETED and none_is_known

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
