"""The handlers of STARTED and EPOCH_STARTED, which run again after a resume because they may set things up."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from ignite.engine import Engine, Events

from epochwise.engines.internals import Fire, handlers_on, rerouted, skip
from epochwise.resume.discovery import engines_reached_by
from epochwise.resume.validation import Validations, labelled, observing, surely_validates
from epochwise.resume.values import Values
from epochwise.saving.optimizers import Optimizer
from epochwise.saving.parts import Part

Observation = dict[str, Any]


class Starts:
    """Notes what each handler did when the event first fired, so that it can do the same again."""

    def __init__(self, trainer: Engine, parts: Mapping[str, Part], validations: Validations) -> None:
        self.observed: dict[str, dict[str, Observation]] = {}  # by event, then by label
        self._trainer = trainer
        self._validations = validations
        self._optimizers = {name: part.thing for name, part in parts.items() if isinstance(part, Optimizer)}
        values = [each for each in parts.values() if isinstance(each, Values) and each.thing is trainer]
        self._values = values[0] if values else None
        # For each handler's id, the handler itself and the engines that it can run.
        self._engines: dict[int, tuple[Any, list[Engine]]] = {}

    def fire_first(self, event: Any, fire: Fire) -> None:
        self.observed[event.name] = {}
        labels = self._labels(event)
        for handler, args in handlers_on(self._trainer, event):
            if id(handler) not in self._engines:
                self._engines[id(handler)] = handler, engines_reached_by(handler, args, self._trainer)

        def choose(handler: Any) -> Any:
            return functools.partial(self._observe, event, labels[id(handler)], handler)

        with rerouted(self._trainer, event, choose):
            fire()

    def fire_again(self, event: Any, fire: Fire) -> None:
        """Fire the event after a resume, skipping the handlers that ran another engine the first time.

        A checkpoint before format 3 does not say which those were, so only handlers that surely validate are skipped.
        """
        labels, observed = self._labels(event), self.observed.get(event.name, {})

        def choose(handler: Any) -> Any:
            seen = observed.get(labels[id(handler)])
            if surely_validates(handler) or (seen is not None and seen["ran an engine"]):
                return skip
            return None if seen is None else functools.partial(self._repeat, seen, handler)

        with rerouted(self._trainer, event, choose):
            fire()

    def _labels(self, event: Any) -> dict[int, str]:
        handlers = labelled(handler for handler, _ in handlers_on(self._trainer, event))
        return {id(handler): label for label, handler in handlers.items()}

    def _observe(self, event: Any, label: str, handler: Any, /, *args: Any, **kwargs: Any) -> None:
        _, engines = self._engines[id(handler)]
        numbers = self._values.numbers() if self._values and event == Events.EPOCH_STARTED else {}
        groups = self._groups()
        # Nothing has been trained at the very start, so a signal need not wait for a validation there.
        stoppable = self._validations.interruptible(engines) if event == Events.STARTED else contextlib.nullcontext()
        with stoppable, observing(engines) as started:
            handler(*args, **kwargs)
        added_to = {name: groups[name] for name, count in self._groups().items() if count > groups[name]}
        self.observed[event.name][label] = {"ran an engine": bool(started), "numbers": numbers, "groups": added_to}

    def _repeat(self, seen: Observation, handler: Any, /, *args: Any, **kwargs: Any) -> None:
        """Run a handler again, with the state's numbers and the optimizers' groups as they were before its
        first run.
        """
        if self._values is not None:
            self._values.rewind(seen["numbers"])
        for name, count in seen["groups"].items():
            if name in self._optimizers:
                del self._optimizers[name].param_groups[count:]
        handler(*args, **kwargs)

    def _groups(self) -> dict[str, int]:
        return {name: len(optimizer.param_groups) for name, optimizer in self._optimizers.items()}
