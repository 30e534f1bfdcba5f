"""`loader.resume`: tells the saving policy where a plain loop stands."""

import functools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from monai.data import CacheDataset, SmartCacheDataset
from monai.metrics import Cumulative

from epochwise.feed.feed import DataFeed
from epochwise.feed.run import Role
from epochwise.formats.position import read_position
from epochwise.formats.resume import Job, Place
from epochwise.loops.checks import USE_STEPS
from epochwise.loops.first_step import FirstStep
from epochwise.loops.steps import Loop
from epochwise.order.position import Position
from epochwise.order.steps import Step
from epochwise.saving.cases import CaseProgress
from epochwise.saving.checkpointer import Checkpointer
from epochwise.saving.epoch_parts import weights_of_samplers
from epochwise.saving.optimizers import Optimizer
from epochwise.saving.parts import Container, Network, Part
from epochwise.saving.policy import FirstStepIsNext, Policy
from epochwise.saving.preemption import exit_by, signal_in
from epochwise.saving.state import JobState
from epochwise.saving.weights import checksums_of, require_same_weights, weights_in
from epochwise.step.running import open_steps
from epochwise.utils.events import emit
from epochwise.utils.messages import EpochwiseError, Once
from epochwise.utils.walk import reachable

_OTHER_LOADERS = "other loaders"


@dataclass(frozen=True)
class LoopResumed:
    """A plain loop is about to run its first step after a restart."""

    state: JobState
    once: Once
    epochs_done: int
    steps_done: int  # in this epoch
    is_counted: bool  # whether `loader.epochs` numbers the epochs


class MetricRows:
    """The state of one of MONAI's cumulative metrics, which have no `state_dict`."""

    def __init__(self, metric: Cumulative) -> None:
        self._metric = metric

    def state_dict(self) -> dict[str, object]:
        return {"rows": self._metric._buffers}

    def load_state_dict(self, state: Mapping[str, list[list[torch.Tensor]] | None]) -> None:
        self._metric.reset()
        self._metric._buffers = state["rows"]


class LoopSaver:
    def __init__(
        self,
        feed: DataFeed,
        role: Role,
        folder: Path,
        every: int | None,
        parts: Mapping[str, object],
        fresh: Collection[str],
        other_loaders: Collection[str],
    ) -> None:
        self._feed = feed
        self._other_loaders = other_loaders  # the names of those among the parts
        self._is_free = not role.trains
        found = _rotating(feed.fetcher.data) | weights_of_samplers(feed.fetcher.data)
        state = JobState(found | dict(_with_networks(parts, role.networks) if role.trains else parts))
        self._checkpointer = Checkpointer(folder, state, feed.meet(), fresh)
        self._has_optimizer = bool(state.things(Optimizer))
        self._thread = threading.get_ident()
        self._in_epochs = False
        self._has_run = False  # whether the loop has done more than look at the first batch
        self._first_step: FirstStep | None = None  # while that step runs
        self._is_in_step: bool | None = None  # whether the loop has been seen to work on a batch inside its step
        self._networks = role.networks
        self._weights: set[int] = set()  # those that the running pass of an inference has run with
        self._saved_weights: Sequence[int] = ()  # those of the pass that this job goes on with
        self._has_found_weights = False  # in a step, because the script has not named them
        # A network among the parts is about to be restored, so this is the last chance to see the script's weights.
        in_parts = weights_in(*state.things(Network).values())
        self._weights_in_parts = checksums_of(in_parts if self._is_free and not self._has_optimizer else ())
        self._in_parts = set(map(id, in_parts))
        self._cases = CaseProgress(self._checkpointer, feed) if self._is_free else None
        self._policy = Policy(self._checkpointer, Job(), every, self._cases, by_engine=False)
        self._signals = self._policy.signals
        self._policy.before_epoch()

    def restore(self, go_to: Callable[[Position], None]) -> None:
        """Restore the state of the latest checkpoint, if there is one, and pass its position to `go_to`."""
        if self._checkpointer.loaded is None:
            return
        place = self._checkpointer.loaded["place"]
        self._saved_weights = place.get("weights", ())
        try:
            self._require_same_weights(self._weights_in_parts)
            self._checkpointer.restore()
        except EpochwiseError:
            self.close()
            raise
        self._checkpointer.restore_generators()
        position = read_position(place["position"])
        go_to(self._cases.start_from(position) if self._cases else position)
        self._feed.restore_source(place.get("sources", []), self._checkpointer.control)

    def epochs(self, numbers: range) -> Iterator[int]:
        self._in_epochs = True
        self._signals.listen()
        try:
            if self._checkpointer.loaded is not None and self._feed.position.epoch_done:
                self._checkpointer.restore_generators()
                self._checkpointer.loaded = None
                if not numbers:
                    self._require_same_weights(self._named_weights())
                    self._policy.report_finished()
            for number in numbers:
                before = self._feed.position.epoch - (not self._feed.position.epoch_done)
                self._policy.before_epoch()
                yield number
                if (passes := self._feed.position.epoch - before) != 1:
                    raise EpochwiseError(
                        f"With resume, each epoch of loader.epochs() must go through the loader once, but one has done "
                        f"so {passes} times. A resumed job would miscount its epochs. Prepare another loader for other "
                        "passes."
                    )
                self._policy.before_epoch()
                self._policy.save(self._place)
        finally:
            self._in_epochs = False
            self._stop_listening()

    def before_fetching(self) -> None:
        self._policy.before_fetching(
            resumes=self._checkpointer.loaded is not None and not self._feed.position.epoch_done
        )

    def before_first_step(self, loop: Loop) -> None:
        checkpointer, position = self._checkpointer, self._feed.position
        checkpointer.control = loop.epoch.run.control
        self._signals.listen()
        if (loaded := checkpointer.loaded) is not None:
            once = self._feed.opener.once
            emit(LoopResumed(checkpointer.state, once, position.epoch - 1, position.steps, self._in_epochs))
        goes_on = loaded is not None and not read_position(loaded["place"]["position"]).epoch_done
        self._saved_weights = self._saved_weights if goes_on else ()
        self._weights = set(self._saved_weights)
        self._take_weights(self._named_weights())
        if loaded is not None and goes_on:
            # The code at the top of the epoch has run a second time, and may have reset a sum.
            checkpointer.undo_changes()
            seen = loaded["place"].get("seen")
            if seen is not None and (self._is_free or checkpointer.control.ranks == 1):
                loop.outcome.seen, loop.outcome.lacks_steps = list(seen), False
            if self._cases is not None:
                self._cases.go_on()
        else:
            self._policy.begin_epoch(self._place)
        if (cases := self._policy.by_case) is not None:
            loop.outcome.seen, loop.outcome.lacks_steps = [(0, [cases.order[each] for each in cases.own])], False
            loop.outcome.places_in = lambda step: [cases.order[each] for each in cases.in_step(step)]
        if not self._has_run:
            emit(FirstStepIsNext(checkpointer.state, ()))

    def request(self) -> int:
        """The request to stop that this rank sends to the others after a step."""
        return 0 if self._is_free else self._signals.request()

    def before_step(self, loop: Loop, step: Step, *, is_last: bool) -> None:
        if not loop.epoch.fetches_ahead and threading.get_ident() != self._thread:
            raise EpochwiseError(
                "With resume, a batch counts as done when the next is taken, but another thread takes those of "
                f"{loop.epoch.run.role.name}, so a restart would leave some out. Fetch ahead with loader.steps(): "
                "`for step in prefetch(loader.steps()): with step: ...`. If the whole loop runs in that thread, call "
                "resume there."
            )
        if loop.outcome.begun > 0:
            self._after_first_step(loop)
            self._go_on()
        self._policy.before_step(
            functools.partial(self._place, loop),
            steps=self._feed.position.iteration if loop.outcome.begun > 0 else None,
            cases=step.records,
            is_last=is_last and (not self._is_free or self._has_found_weights),
            signal=signal_in(loop.outcome.signals),
        )
        if (cases := self._policy.by_case) is not None:
            cases.own += cases.in_step(step)
        if loop.outcome.begun == 0:
            self._watch_first_step(loop)

    def before_end(self, loop: Loop) -> None:
        self._after_first_step(loop)
        # Weights that have no name show only in a step, so the last one is left for a restart to run again.
        self._policy.after_steps(None if self._has_found_weights else functools.partial(self._place, loop))

    def after_epoch(self, loop: Loop, *, counts: bool) -> None:
        self._stop_watching()
        if counts:
            self._go_on()
            self._policy.save_before_next_step()
            self._policy.before_epoch()
        if self._in_epochs:
            self._signals.listen()
        elif not loop.outcome.was_left and (number := signal_in(loop.outcome.signals) or self._signals.heard()):
            exit_by(number)  # The checkpoint from before the last step is the one to resume from.
        else:
            self._stop_listening()

    def close(self, *, failed: bool = False) -> None:
        self._stop_watching()
        self._policy.close(failed=failed)

    def _watch_first_step(self, loop: Loop) -> None:
        needs_proof = self._is_in_step is None and not loop.epoch.fetches_ahead
        finds_weights = self._is_free and not self._networks
        parts = [part for part in self._checkpointer.state.parts.values() if needs_proof and _shows_work(part)]
        if needs_proof or finds_weights:
            sees_all = finds_weights or not (self._networks or self._has_optimizer)
            self._first_step = FirstStep(loop, parts, self._on_module if sees_all else None)

    def _stop_watching(self) -> FirstStep | None:
        first, self._first_step = self._first_step, None
        if first is not None:
            first.close()
        return first

    def _after_first_step(self, loop: Loop) -> None:
        if (first := self._stop_watching()) is None:
            return
        self._require_same_weights(self._weights)  # The script may have caught the error in its step.
        if self._is_in_step is not None or loop.epoch.fetches_ahead:
            return
        self._is_in_step = first.has_worked()
        if self._is_in_step:
            return
        found = (
            f"With resume, a batch counts as done when the next is taken, but the loop over {loop.epoch.run.role.name} "
            "has run no network and changed no part in its first step, as behind a prefetcher"
        )
        remedy = f"{USE_STEPS} Without a prefetcher, loop over loader.steps() itself."
        if not self._is_free and (self._networks or self._has_optimizer or self._checkpointer.control.ranks > 1):
            raise EpochwiseError(f"{found}, so a restart could leave batches out. {remedy}")
        self._policy.saves_in_epoch = False
        self._feed.opener.once.warn(f"{found}. So after a stop, these cases run again. {remedy}")

    def _on_module(self, module: torch.nn.Module) -> None:
        if self._is_free and (found := checksums_of(self._outside_parts([module]))):
            self._has_found_weights = True
            self._take_weights(found)

    def _named_weights(self) -> set[int]:
        return self._weights_in_parts | checksums_of(self._outside_parts(self._networks if self._is_free else ()))

    def _outside_parts(self, modules: Sequence[torch.nn.Module]) -> list[torch.Tensor]:
        return [each for each in weights_in(*modules) if id(each) not in self._in_parts]

    def _take_weights(self, found: set[int]) -> None:
        self._weights |= found
        self._require_same_weights(found)

    def _require_same_weights(self, found: set[int]) -> None:
        more = " If only the case decides which modules run or what they hold, name the model as network=."
        require_same_weights(found, self._saved_weights, self._checkpointer.folder.path, more * self._has_found_weights)

    def _go_on(self) -> None:
        """A step has run, so changes to the parts are no longer undone, and the checkpoint's memory is freed."""
        self._checkpointer.loaded = None
        self._has_run = True

    def _place(self, loop: Loop | None = None) -> Place:
        """Inference also saves this rank's steps so far, which `gather` needs."""
        if loop is not None and not self._is_free:
            self._require_other_loaders_are_saved()
        keeps_seen = self._is_free or (self._checkpointer.control.ranks == 1 and not self._feed.options.networks)
        keeps_seen &= self._policy.by_case is None
        seen = loop.outcome.seen if loop and keeps_seen and not loop.outcome.lacks_steps else None
        seen = seen and [(number, list(rows)) for number, rows in seen]
        sources = [] if self._is_free and loop is not None else self._feed.sources(self._checkpointer.control)
        return Place(weights=sorted(self._weights), sources=sources, position=self._feed.state_dict(), seen=seen)

    def _require_other_loaders_are_saved(self) -> None:
        """The order of the loaders is checked once, because a later step may be untrained only as it was skipped."""
        if _OTHER_LOADERS in self._checkpointer.state.unwanted:
            return
        for other in [each for each in open_steps() if each.setting.uneven != "free"]:
            if (name := other.setting.loader) not in self._other_loaders:
                raise EpochwiseError(
                    f"A checkpoint must hold the position of each loader that trains, but {name} would start anew. Add "
                    f"it to parts=. To leave it out, pass parts={{{_OTHER_LOADERS!r}: None}}."
                )
            if self._feed.opener.once.first(f"the turn of {name}") and not other.is_touched:
                raise EpochwiseError(
                    f"A checkpoint is due when {name} has given a batch that is not trained yet, so a restart would "
                    "leave that out. Call resume on the loader that comes first in a step."
                )

    def _stop_listening(self) -> None:
        """Give signals their usual effect outside the loop, unless one has arrived and is yet to be obeyed."""
        if not self._signals.heard():
            self._signals.close()


def _rotating(loader: object) -> dict[str, object]:
    inside = reachable(getattr(loader, "dataset", None), lambda each: isinstance(each, CacheDataset))
    found = [each for each in inside if isinstance(each, SmartCacheDataset)]
    return {f"SmartCacheDataset {number}": each for number, each in enumerate(found, 1)}


def _shows_work(part: Part) -> bool:
    """A prefetcher changes none of these, while it may move another loader or draw from a generator."""
    return isinstance(part, Container | Optimizer) or isinstance(part.thing, MetricRows)


def _with_networks(parts: Mapping[str, object], networks: Sequence[torch.nn.Module]) -> dict[str, object]:
    """Add the networks to `parts`, except those that it holds already, with or without their wrapper."""
    named = {id(each) for part in parts.values() if isinstance(part, torch.nn.Module) for each in part.parameters()}
    own = {}
    for number, network in enumerate(networks, 1):
        parameters = {id(each) for each in network.parameters()}
        if not parameters or not parameters <= named:
            name = "network" if number == 1 else f"network {number}"
            own[name if parts.get(name) is None else f"prepared {name}"] = network
    return {**own, **parts}
