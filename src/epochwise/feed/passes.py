"""One open pass over the data, and the checks that it is the same pass on all ranks and after a resume."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from epochwise.feed.sameness import Sameness
from epochwise.loading.reader import BatchReader
from epochwise.loading.stall import Activity
from epochwise.order.position import Facts
from epochwise.order.steps import Batch
from epochwise.ranks.control import ControlGroup
from epochwise.ranks.lockstep import Lockstep, order_differs
from epochwise.sources.survey import Survey
from epochwise.utils.messages import EpochwiseError, Once, warn


@dataclass
class EpochCounts:
    """One rank's counts for an epoch. They are all integers, so that they can be sent without waiting."""

    records: int = 0
    steps: int = 0
    fillers: int = 0
    dropped: int = 0
    skipped: int = 0
    hits: int = 0
    misses: int = 0
    wait_microseconds: int = 0


@dataclass
class TimedBatches:
    """A reader's batches. Each wait for one is timed, and noted in the current run's activity."""

    reader: BatchReader
    once: Once
    activity: Activity
    seconds: float = 0.0

    def __post_init__(self) -> None:
        self._batches = self.reader.batches()

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        began = time.perf_counter()
        with self.once.filtering(), self.activity.loading(self.reader):
            batch = next(self._batches, None)
        self.seconds += time.perf_counter() - began
        if batch is None:
            raise StopIteration
        return batch

    def close(self) -> None:
        self._batches.close()


@dataclass
class PassSummary:
    """What the ranks compare when the epoch ends. Unlike the pass, it holds no data."""

    facts: Facts
    sameness: Sameness | None  # if ranks share the source
    workers: int
    starts_workers: bool  # whether each pass starts new worker processes
    survey: Survey | None = None


class Pass:
    def __init__(self, batches: TimedBatches, control: ControlGroup, *, syncs_each_step: bool, is_own: bool) -> None:
        """`is_own` says that this rank saved the starting position itself, while it was not in lockstep."""
        self.batches = batches
        self.spec = batches.reader.spec
        cursor = self.cursor = batches.reader.cursor
        config = self.config = cursor.config
        self.source_facts = self.spec.source.facts(config)
        self.layout_facts = cursor.layout_facts()
        facts = self.source_facts | self.layout_facts | cursor.shared_facts()
        facts |= self.spec.source.settings() | {"drop_last": config.drop_last, "repeats": self.spec.repeats}
        sameness = Sameness(self.spec, config, control, batches.once) if config.deal and control.ranks > 1 else None
        starts_workers = self.spec.workers > 0 and not self.spec.threads and not batches.reader.workers.lasting
        self.summary = PassSummary(facts, sameness, self.spec.workers, starts_workers)
        self.has_steps = config.start.begun
        control = ControlGroup() if config.uneven == "free" else control
        fingerprint = cursor.replayed[1] if cursor.replayed else 0
        everyone = control.exchange((facts, fingerprint, cursor.layout.batch_size))
        if config.deal:
            compare_ranks([each[0] for each in everyone], control)
        if sameness is not None:
            sameness.before_loading()
        if config.start.begun:
            self._require_position(is_own=is_own)
            if is_own:  # Each rank resumes at a different item, so their items cannot be compared.
                self.summary.sameness = None
            self._check_resume(fingerprint if config.shared else sum(each[1] for each in everyone))
        elif config.start.source:
            self._check_new_pass()
        slots = max(each[2] for each in everyone) if cursor.has_origins else 0
        self.lockstep = Lockstep(
            batches, control, config.uneven, config.record_seed, cursor.dealt, slots, fingerprint, syncs_each_step
        )

    def prime(self) -> None:
        """Load the first batches, and see whether the ranks' items are alike before a step runs."""
        self.lockstep.prime()
        if self.summary.sameness is not None and self.lockstep.control.ranks > 1:
            self.lockstep.compares = not self.summary.sameness.at_first_step(self.cursor.survey)

    def go_on_with(self, activity: Activity, control: ControlGroup, *, syncs_each_step: bool) -> None:
        """Carry the open pass into another epoch, which may belong to another run."""
        self.batches.activity = activity
        if self.lockstep.control.ranks > 1 and self.lockstep.control is not control:
            self.lockstep.move_to(control)
        self.lockstep.syncs_each_step = syncs_each_step

    def hand_over_counts(self, counts: EpochCounts) -> None:
        counts.dropped += self.cursor.dropped
        counts.wait_microseconds += int(self.batches.seconds * 1e6)
        self.cursor.dropped = 0
        self.batches.seconds = 0.0
        self.summary.survey = self.cursor.survey

    def _check_new_pass(self) -> None:
        saved = self.config.start.source
        if change := _change({"shuffle size": saved["shuffle size"]}, self.source_facts):
            raise EpochwiseError(f"{change} Restore it, or load the checkpoint without the trainer.")
        # This is only a warning, because data may grow between epochs and each epoch is still complete.
        if change := _change(saved, self.source_facts):
            warn(f"{change} Training goes on with the new data.")

    def _require_position(self, *, is_own: bool) -> None:
        if self.config.uneven == "free" and self.config.ranks > 1 and not self.cursor.dealt and not is_own:
            raise EpochwiseError(
                "With uneven='free', ranks that read data of their own have no common position, so this pass "
                "cannot go on from its middle. Resume from a checkpoint at the end of an epoch."
            )

    def _check_resume(self, fingerprint: int) -> None:
        config, start, replayed = self.config, self.config.start, self.cursor.replayed
        stepwise = "This source's position is a count of steps, so resume with the same layout"
        for saved, now, remedy in (
            (start.source, self.source_facts, "Restore it"),
            (start.layout, self.layout_facts, stepwise),
        ):
            if change := _change(saved, now):
                raise EpochwiseError(f"{change} {remedy}, or resume from a checkpoint at the end of an epoch.")
        if replayed is not None and (replayed[0], fingerprint) != (start.taken, start.fingerprint):
            before = f"the fingerprint {start.fingerprint:#x}"
            found = f"the fingerprint {fingerprint:#x}"
            if config.shared:
                before = f"{start.taken} records with {before}"
                found = f"{replayed[0]} records with {found}"
            raise EpochwiseError(
                f"The source has changed since the checkpoint: the pass had begun with {before}, and now begins with "
                f"{found}. A source must be repeatable to resume in mid-epoch. Restore it, or resume from a "
                "checkpoint at the end of an epoch."
            )


def compare_ranks(facts: list[Facts], control: ControlGroup) -> None:
    for name in sorted({name for each in facts for name in each}):
        values = [each.get(name) for each in facts]
        odd_ones = [rank for rank, value in enumerate(values) if value != values[0]]
        if not odd_ones:
            continue
        found = f"the {name} is {values[0]} on the one and {values[odd_ones[0]]} on the other"
        if name in ("batch size", "global batch size", "number of workers", "drop_last", "repeats"):
            raise EpochwiseError(
                f"All ranks must cut their steps alike, but {control.name([0])} and {control.name(odd_ones)} do not: "
                f"{found}. Build the same loader on every rank."
            )
        raise order_differs(control, odd_ones, f"({found})")


def _change(saved: Facts, now: Facts) -> str | None:
    name = next((name for name in saved if saved[name] != now.get(name)), None)
    return name and f"The {name} has changed since the checkpoint: it was {saved[name]}, and now it is {now.get(name)}."
