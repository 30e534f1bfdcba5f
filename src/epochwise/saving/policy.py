"""When a job saves, under an engine and in a plain loop alike.

A checkpoint is saved between two steps, and when all the code for an epoch has run. None is saved between an epoch's
last step and that code. So a resumed epoch always has a step left, and no checkpoint needs a batch or an output.

Ranks that do not wait for each other, as in inference, save one checkpoint together when an epoch begins. Each then
keeps its progress in a file of its own. `cases.py` says how a restart deals with those files.
"""

import logging
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from epochwise.formats.resume import Job, Place
from epochwise.saving.cases import CaseProgress
from epochwise.saving.checkpointer import Checkpointer
from epochwise.saving.epoch_parts import EpochSchedulers, SamplerWeights
from epochwise.saving.optimizers import AppliedGradients, Optimizer
from epochwise.saving.preemption import Preemption, exit_by
from epochwise.saving.state import JobState, OtherOptimizers, require_savable
from epochwise.utils.events import emit
from epochwise.utils.generators import own_turn
from epochwise.utils.messages import EpochwiseError, brief, is_path, require_count

Describe = Callable[[], Place]  # says where the job stands, and is called only if a save is made

_SIGNAL = "stopped by a signal"
_SECONDS_BETWEEN_LOOKS = 0.25


@dataclass(frozen=True)
class FirstStepIsNext:
    """The job has restored its state, if there was any, and has yet to change it."""

    state: JobState
    code: tuple[object, ...]  # an engine's step function and handlers


@dataclass(frozen=True)
class AboutToSave:
    """Rank 0 is about to write a checkpoint."""

    state: JobState


def checked_names(fresh: object) -> list[str]:
    if not isinstance(fresh, list | tuple | set) or not all(isinstance(each, str) for each in fresh):
        raise TypeError(f'fresh must be a list of names of parts, such as ["optimizer"], got {brief(fresh)}.')
    return list(fresh)


def checked_arguments(
    directory: str | os.PathLike[str], every: int | None, parts: object, also: tuple[type, ...] = ()
) -> tuple[Path, dict[str, object]]:
    """The folder and the parts, from the arguments that `ResumeHandler` and a loader's `resume` share.

    `also` lists further types of part to accept, which the caller saves by itself.
    """
    require_count("every", every, 1, optional=True)
    if not is_path(directory) or os.path.isfile(directory):
        raise ValueError(f"directory must be the path of a folder, got {brief(directory)}.")
    if not isinstance(parts, Mapping | None):
        raise TypeError(f"parts must be a dict from names to what is saved, got {brief(parts)}.")
    for name, thing in (parts or {}).items():
        require_savable(name, None if isinstance(thing, also) else thing)
    return Path(directory).expanduser().absolute(), dict(parts or {})


class Policy:
    """Saves a job as it reaches the points that are this class's methods, and then obeys any signal.

    It opens the folder at once, and reads the latest checkpoint. The caller restores the parts.

    Args:
        checkpointer: Does the saving.
        job: What a checkpoint of an earlier format may need to know.
        every: The most steps between two saves, or in an inference the most cases of one rank.
        cases: Those of an inference. None if the job trains.
        by_engine: An engine's counters say where an accumulation stands, and its networks stay as they are unless it
            has an optimizer. Neither is known of a plain loop.
    """

    def __init__(
        self, checkpointer: Checkpointer, job: Job, every: int | None, cases: CaseProgress | None, *, by_engine: bool
    ) -> None:
        try:
            checkpointer.open(job, each_rank_writes=cases is not None)
            if checkpointer.loaded and ("trainer" if by_engine else "position") not in checkpointer.loaded["place"]:
                own, other = ("An engine", "a plain loop's") if by_engine else ("A plain loop", "an engine's")
                raise EpochwiseError(
                    f"{own} can go on only from its own checkpoints, but {checkpointer.folder.path} holds {other}. "
                    "Give another directory."
                )
            if cases is not None:
                cases.take_over(job)
        except BaseException:
            checkpointer.close()
            raise
        self.checkpointer = checkpointer
        self.cases = cases
        self.signals = Preemption()
        self.saves_in_epoch = True
        self.every = every
        self._by_engine = by_engine
        self._applied = AppliedGradients(checkpointer.state.things(Optimizer))
        self._strangers = OtherOptimizers(checkpointer.state)
        self._is_due = False
        self._unsaved_cases = 0
        self._next_look = 0.0
        self.signals.listen()

    @property
    def by_case(self) -> CaseProgress | None:
        return self.cases if self.cases is not None and self.cases.marks is not None else None

    @property
    def apart(self) -> bool:
        """Whether each rank saves its progress in a file of its own.

        An engine's single rank that knows no cases saves whole checkpoints, from which any number of ranks can go on.
        """
        is_shared = self._by_engine and self.checkpointer.control.ranks == 1 and self.by_case is None
        return self.cases is not None and not is_shared

    def report_finished(self) -> None:
        if self.checkpointer.control.rank == 0:
            logging.getLogger("epochwise").warning(
                f"epochwise: {self.checkpointer.folder.path} holds a job that is finished, so no step will run and its "
                "weights stand. To run on other data, as for another fold, give that a directory of its own."
            )

    def before_epoch(self) -> None:
        """Called when an epoch is over, and again before the code at the top of the next one."""
        for part in self.checkpointer.state.of_kind(EpochSchedulers):
            part.begin()

    def before_fetching(self, *, resumes: bool) -> None:
        for part in self.checkpointer.state.of_kind(SamplerWeights):
            part.before_fetching(resumes=resumes)
        if resumes and self.cases is not None:
            self.cases.require_same_data()

    def begin_epoch(self, describe: Describe) -> None:
        """A resumed epoch does not call this."""
        if self.cases is not None:
            self.cases.begin()
        if self.apart:
            self._save_together(lambda: describe() | {"by_case": self.by_case is not None})

    def before_step(self, describe: Describe, *, steps: int | None, cases: int, is_last: bool, signal: int) -> None:
        """Called when the next step has been fetched.

        Args:
            describe: For the kind of file that this policy saves inside an epoch.
            steps: Those of the whole job so far, or None before the first of an epoch.
            cases: Those of the next step.
            is_last: Whether the next step ends the epoch, and a restart is to run it again.
            signal: One that the ranks have agreed on.
        """
        self._strangers.require_none()
        for schedulers in self.checkpointer.state.of_kind(EpochSchedulers):
            schedulers.before_step()
        if steps is None:
            for weights in self.checkpointer.state.of_kind(SamplerWeights):
                weights.after_fetching()
        if self.cases is not None:
            unsaved = self._unsaved_cases
            is_full = self.every is not None and unsaved + cases > self.every
            self._save_cases(describe, is_due=unsaved > 0 and (is_full or is_last))
            self._unsaved_cases += cases
        elif self.saves_in_epoch:
            if steps is not None:
                self._is_due |= is_last or bool(signal) or (self.every is not None and steps % self.every == 0)
            if self._is_due and not self._waits_for_optimizer():
                self.save(describe)
        self._applied.begin_step()

    def after_steps(self, describe: Describe | None) -> None:
        """Called when this rank has run all steps of the epoch, before it waits for the others. None saves nothing."""
        if self.apart:
            self._save_cases(describe, is_due=True)
            self.signals.close()  # While this rank waits for the others, a signal may end it at once.

    def save_before_next_step(self) -> None:
        self._is_due = True

    def save(self, describe: Describe, *, ends_job: bool = False) -> None:
        """Save now, and end the job if any rank has got a signal. This is a collective."""
        self._save_together(describe, keeps_start=ends_job and self.by_case is not None and self.saves_in_epoch)
        if number := max(self.checkpointer.control.numbers(self.signals.heard(), "to save a checkpoint")):
            exit_by(number)

    def close(self, *, failed: bool) -> None:
        try:
            if (number := self.signals.heard()) and not failed:  # It has arrived after the last checkpoint.
                self.checkpointer.folder.unlock()
                exit_by(number)
        finally:
            self.signals.close()
            self.checkpointer.close()
            self._applied.close()
            self._strangers.close()

    def _waits_for_optimizer(self) -> bool:
        """A loop's own count of the gradients that it has accumulated would be lost."""
        control = self.checkpointer.control
        return not self._by_engine and any(control.numbers(self._applied.is_accumulating(), "to save a checkpoint"))

    def _save_together(self, describe: Describe, *, keeps_start: bool = False) -> None:
        self._strangers.require_none()
        if self.checkpointer.control.rank == 0:
            emit(AboutToSave(self.checkpointer.state))
        with self.signals.saving(), own_turn():
            self.checkpointer.save(
                describe(), self._applied.stepped(self.checkpointer.control), keeps_start=keeps_start
            )
        self._is_due, self._unsaved_cases = False, 0

    def _save_cases(self, describe: Describe | None, *, is_due: bool) -> None:
        try:
            number = self._signal_of_any_rank()
        except EpochwiseError:
            self._save_progress(describe)
            raise
        if is_due or number:
            self._save_progress(describe)
        if number:
            exit_by(number)

    def _save_progress(self, describe: Describe | None) -> None:
        if describe is None or not self.saves_in_epoch:
            return
        if self.apart:
            with self.signals.saving():
                place = describe() | (self.by_case.place() if self.by_case else {})
                self.checkpointer.save_own(place, with_networks=not self._by_engine)
            self._unsaved_cases = 0
        else:
            self._save_together(describe)

    def _signal_of_any_rank(self) -> int:
        """The signal that this rank or another has received, or 0. It does not wait for the other ranks."""
        control, number = self.checkpointer.control, self.signals.heard()
        if control.ranks == 1 or (not number and time.monotonic() < self._next_look):
            return number
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        try:
            if number:
                control.store.set(_SIGNAL, str(number))
            return number or (int(control.store.get(_SIGNAL)) if control.store.check([_SIGNAL]) else 0)
        except RuntimeError as error:
            if number:
                return number
            raise EpochwiseError("Lost contact with rank 0, which has exited. Start the job again to go on.") from error
