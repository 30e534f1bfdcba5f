"""One open pass over the data, and the checks that it is the same pass on all ranks and after a resume."""

import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from epochwise.feed.seed_trials import require_one_shuffle
from epochwise.loading.reader import BatchReader
from epochwise.loading.stall import Activity
from epochwise.order.position import Facts
from epochwise.order.seeds import derive
from epochwise.order.steps import Batch
from epochwise.ranks.control import ControlGroup
from epochwise.ranks.lockstep import Lockstep, order_differs
from epochwise.utils.messages import EpochwiseError, Once, warn

_EPOCH = "epoch's number"
_FROM_AN_END = "resume from a checkpoint at the end of an epoch"


class SourceChanged(EpochwiseError):
    """A pass that is resumed does not begin with the records that it had begun with."""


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
    """What the ranks compare when the epoch ends. Unlike the pass, it holds no batch."""

    facts: Facts
    workers: int
    starts_workers: bool  # whether each pass starts new worker processes
    is_shared: bool  # whether all ranks have read it from one source, and from the same start
    # If presharded ranks are to compare their records, a number that stands for what this rank's dataset holds.
    holding: int | None = None
    marks: list[int] = field(default_factory=list)  # as in `Cursor`
    # To be called on all ranks if their marks overlap, unless the data cannot be read again.
    explain_overlap: Callable[[ControlGroup], None] | None = None


class Pass:
    def __init__(
        self,
        reader: BatchReader,
        watched: Callable[[BatchReader], TimedBatches],
        control: ControlGroup,
        *,
        syncs_each_step: bool,
        is_own: bool,
    ) -> None:
        """`is_own` says that this rank saved the starting position itself, while it was not in lockstep."""
        reader.is_ahead = True
        batches = self.batches = watched(reader)
        spec = self.spec = reader.spec
        cursor = self.cursor = reader.cursor
        config = self.config = cursor.config
        split = config.split
        self.source_facts = spec.source.facts(config)
        self.layout_facts = cursor.layout_facts()
        self.has_steps = config.start.begun
        self.was_cut = False  # whether an epoch has begun in its middle, because its iterator cannot start again
        epoch: Facts = {_EPOCH: config.order.epoch}
        facts = self.source_facts | self.layout_facts | cursor.shared_facts() | epoch
        facts |= {"drop_last": spec.source.drop_last, "repeats": spec.repeats}
        control = ControlGroup() if split.uneven == "free" else control
        fingerprint = cursor.replayed[1] if cursor.replayed else 0
        everyone = control.exchange((facts if split.deal else epoch, fingerprint, cursor.layout.batch_size))
        if split.seeded:
            compare_ranks([each[0] for each in everyone], control)
        if config.start.begun:
            self._require_position(is_own=is_own)
            self._check_resume(fingerprint if split.shared else sum(each[1] for each in everyone))
        elif config.start.source:
            self._check_new_pass()
        starts_workers = spec.workers > 0 and not spec.threads and not reader.workers.lasting
        # Ranks that each resume at an item of their own cannot compare their items.
        is_shared = split.deal and not (is_own and config.start.begun)
        self.summary = PassSummary(facts, spec.workers, starts_workers, is_shared)
        if split.presharded and cursor.iterator is None:
            self.summary.explain_overlap = functools.partial(require_one_shuffle, spec, config, watched)
        slots = max(each[2] for each in everyone) if cursor.has_origins else 0
        self.lockstep = Lockstep(
            batches, control, split.uneven, config.record_seed, cursor.dealt, slots, fingerprint, syncs_each_step
        )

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
        self.summary.marks = [derive(self.summary.holding or 0, mark) for mark in self.cursor.marks]

    def _check_new_pass(self) -> None:
        saved = self.config.start.source
        if change := _change({"shuffle size": saved["shuffle size"]}, self.source_facts):
            raise EpochwiseError(f"{change} Restore it, or load the checkpoint without the trainer.")
        # This is only a warning, because data may grow between epochs and each epoch is still complete.
        if change := _change(saved, self.source_facts):
            warn(f"{change} Training goes on with the new data.")

    def _require_position(self, *, is_own: bool) -> None:
        if self.config.split.uneven == "free" and self.config.split.ranks > 1 and not self.cursor.dealt and not is_own:
            raise EpochwiseError(
                "With uneven='free', ranks that read data of their own have no common position, so this pass "
                "cannot go on from its middle. Resume from a checkpoint at the end of an epoch."
            )

    def _check_resume(self, fingerprint: int) -> None:
        config, start, replayed = self.config, self.config.start, self.cursor.replayed
        other = "give the progress another folder" if config.split.uneven == "free" else _FROM_AN_END
        stepwise = "This source's position is a count of steps, so resume with the same layout"
        for saved, now, remedy in (
            (start.source, self.source_facts, "Restore it"),
            (start.layout, self.layout_facts, stepwise),
        ):
            if change := _change(saved, now):
                raise EpochwiseError(f"{change} {remedy}, or {other}.")
        if replayed is not None and (replayed[0], fingerprint) != (start.taken, start.fingerprint):
            before = f"the fingerprint {start.fingerprint:#x}"
            found = f"the fingerprint {fingerprint:#x}"
            if config.split.shared:
                before = f"{start.taken} records with {before}"
                found = f"{replayed[0]} records with {found}"
            raise SourceChanged(
                f"The source has changed since the checkpoint: the pass had begun with {before}, and now begins with "
                f"{found}. A source must be repeatable to resume in mid-epoch. Restore it, or {other}."
            )


def compare_ranks(facts: list[Facts], control: ControlGroup) -> None:
    for name in sorted({name for each in facts for name in each}):
        values = [each.get(name) for each in facts]
        odd_ones = [rank for rank, value in enumerate(values) if value != values[0]]
        if not odd_ones:
            continue
        found = f"the {name} is {values[0]} on the one and {values[odd_ones[0]]} on the other"
        if name == _EPOCH:
            raise EpochwiseError(
                f"All ranks must give set_epoch the same number, but {control.name([0])} and {control.name(odd_ones)} "
                f"do not: {found}. Call it alike on every rank, or leave it to epochwise."
            )
        if name in ("batch size", "global batch size", "number of workers", "drop_last", "repeats"):
            raise EpochwiseError(
                f"All ranks must cut their steps alike, but {control.name([0])} and {control.name(odd_ones)} do not: "
                f"{found}. Build the same loader on every rank."
            )
        raise order_differs(control, odd_ones, f"({found})")


def _change(saved: Facts, now: Facts) -> str | None:
    name = next((name for name in saved if saved[name] != now.get(name)), None)
    return name and f"The {name} has changed since the checkpoint: it was {saved[name]}, and now it is {now.get(name)}."


def require_few(skipped: list[str], most: int, epoch: int) -> None:
    if len(skipped) > most:
        listed = "".join(f"\n  {each}" for each in skipped)
        raise EpochwiseError(
            f"max_skipped={most} records may fail to load in an epoch, but {len(skipped)} have in epoch {epoch}. Mend "
            f"or remove them, or raise max_skipped. check(..., load=True) lists all bad records.{listed}"
        )
