"""The handlers of STARTED and EPOCH_STARTED, which run again after a resume because they may set things up."""

import contextlib
import functools
from collections import Counter

from ignite.engine import Engine, Events
from monai.handlers import ValidationHandler

from epochwise.engines.internals import EventHandler, Fire, handlers_on, owner_of, rerouted, skip
from epochwise.engines.parts import Scores
from epochwise.engines.values import Values
from epochwise.formats.resume import StartNote
from epochwise.saving.optimizers import Optimizer
from epochwise.saving.state import JobState


def name_of(handler: EventHandler) -> str:
    owner = owner_of(handler)
    return getattr(owner, "__name__", type(owner).__name__)


class Starts:
    """Notes what each handler did when the event first fired, so that it can do the same again."""

    def __init__(self, trainer: Engine, state: JobState) -> None:
        self.notes: dict[str, dict[str, StartNote]] = {}  # by event, then by the handler's name and number
        self._trainer = trainer
        self._optimizers = state.things(Optimizer)
        self._values = [each for each in state.parts.values() if isinstance(each, Values) and each.thing is trainer]
        self._evaluators = {*state.things(Scores).values(), *state.things(Values).values()} - {trainer}

    def fire_first(self, event: Events, fire: Fire) -> None:
        self.notes[event.name] = {}
        labels = self._labels(event)
        with rerouted(self._trainer, event, lambda each: functools.partial(self._note, event, labels[id(each)], each)):
            fire()

    def fire_again(self, event: Events, fire: Fire) -> None:
        """Fire the event after a resume, without the handlers that ran another engine the first time."""
        labels, notes = self._labels(event), self.notes.get(event.name, {})

        def choose(handler: EventHandler) -> EventHandler | None:
            if (note := notes.get(labels[id(handler)])) is None:
                return skip if isinstance(owner_of(handler), ValidationHandler) else None
            return skip if note["ran_an_engine"] else functools.partial(self._repeat, note, handler)

        with rerouted(self._trainer, event, choose):
            fire()

    def _labels(self, event: Events) -> dict[int, str]:
        numbers, labels = Counter[str](), {}
        for handler, _ in handlers_on(self._trainer, event):
            numbers[name := name_of(handler)] += 1
            labels[id(handler)] = f"{name} {numbers[name]}"
        return labels

    def _note(self, event: Events, label: str, handler: EventHandler, /, *args: object, **kwargs: object) -> None:
        numbers = self._values[0].numbers() if self._values and event == Events.EPOCH_STARTED else {}
        groups, started = self._groups(), list[bool]()
        with contextlib.ExitStack() as stack:
            for evaluator in self._evaluators:
                stack.enter_context(evaluator.add_event_handler(Events.STARTED, lambda: started.append(True)))
            handler(*args, **kwargs)
        added_to = {name: groups[name] for name, count in self._groups().items() if count > groups[name]}
        self.notes[event.name][label] = StartNote(ran_an_engine=bool(started), numbers=numbers, groups=added_to)

    def _repeat(self, note: StartNote, handler: EventHandler, /, *args: object, **kwargs: object) -> None:
        """Run a handler with the state's numbers and the optimizers' groups as they were before its first run."""
        for values in self._values:
            values.rewind(note["numbers"])
        for name, count in note["groups"].items():
            if name in self._optimizers:
                del self._optimizers[name].param_groups[count:]
        handler(*args, **kwargs)

    def _groups(self) -> dict[str, int]:
        return {name: len(optimizer.param_groups) for name, optimizer in self._optimizers.items()}
