"""One open pass over the data, and the checks that it is the same pass on all ranks and after a resume."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from epochwise.basics.messages import EpochwiseError, Once, warn
from epochwise.loading.crew import Crew
from epochwise.loading.opening import open_reading
from epochwise.loading.plan import Plan
from epochwise.loading.stall import Watchdog
from epochwise.ranks.lockstep import Batch, Lockstep, order_differs
from epochwise.ranks.vote import Vote
from epochwise.sources.kinds import Sharded
from epochwise.sources.recipe import Recipe


@dataclass
class Tally:
    """One rank's account of an epoch."""

    dropped: int = 0
    hits: int = 0
    misses: int = 0
    wait_seconds: float = 0.0
    empty_pass: bool = False


class Pass:
    def __init__(
        self,
        data: Any,
        recipe: Recipe,
        plan: Plan,
        crew: Crew,
        vote: Vote,
        *,
        once: Once,
        watch: Callable[[], Watchdog],
    ) -> None:
        self.recipe, self.plan = recipe, plan
        self.wait_seconds = 0.0
        self._once, self._watch = once, watch
        self._vote = Vote() if plan.uneven == "free" else vote
        self.reading = open_reading(data, recipe, plan, crew)
        self.iterator = getattr(recipe.source, "iterator", None)
        self.by_shards = isinstance(recipe.source, Sharded) and plan.one_source
        self.shard_count = len(recipe.source.shards) if isinstance(recipe.source, Sharded) else 0
        self.shared_facts = self.reading.source_facts() | self.reading.layout_facts()
        self.shared_facts["batch size"] = self.reading.layout.batch_size
        fingerprint = self.reading.skipped[1] if self.reading.skipped else 0
        everyone = self._vote.exchange((self.shared_facts, fingerprint))
        if plan.deal:
            compare_ranks([facts for facts, _ in everyone], self._vote, by_shards=self.by_shards)
        self._check_resume(fingerprint if plan.one_source else sum(each for _, each in everyone), vote)
        slots = max(facts["batch size"] for facts, _ in everyone) if self.by_shards else 0
        dealt = plan.deal and not self.by_shards
        self.lockstep = Lockstep(
            self._timed(), self._vote, plan.uneven, dealt=dealt, origin_slots=slots, fingerprint=fingerprint
        )

    def _timed(self) -> Iterator[Batch]:
        batches = self.reading.batches()
        while True:
            watchdog = self._watch()
            watchdog.reading = self.reading
            began = time.perf_counter()
            with self._once.filtering(), watchdog.loading():
                batch = next(batches, None)
            self.wait_seconds += time.perf_counter() - began
            if batch is None:
                return
            yield batch

    def _check_resume(self, fingerprint: int, vote: Vote) -> None:
        start = self.plan.start
        source, layout = self.reading.source_facts(), self.reading.layout_facts()
        if start.begun:
            if self._vote.ranks != vote.ranks and (self.by_shards or not self.plan.one_source):
                raise EpochwiseError(
                    "With uneven='free', ranks that read data of their own have no common position, so this pass "
                    "cannot go on from its middle. Resume from a checkpoint at the end of an epoch."
                )
            stepwise = "This source's position is a count of steps, so resume with the same layout"
            for saved, now, remedy in ((start.source, source, "Restore it"), (start.layout, layout, stepwise)):
                if change := _change(saved, now):
                    raise EpochwiseError(f"{change} {remedy}, or resume from a checkpoint at the end of an epoch.")
            self._require_same_records(fingerprint)
        elif start.source:
            if change := _change({"shuffle size": start.source["shuffle size"]}, source):
                raise EpochwiseError(f"{change} Restore it, or load the checkpoint without the trainer.")
            if change := _change(start.source, source):  # data may grow between epochs, and each stays whole
                warn(f"{change} Training goes on with the new data.")
        start.source, start.layout = source, layout

    def _require_same_records(self, fingerprint: int) -> None:
        start, skipped = self.plan.start, self.reading.skipped
        if skipped is not None and (skipped[0], fingerprint) != (start.taken, start.fingerprint):
            saved, found = (
                f"{f'{count} records with ' if self.plan.one_source else ''}the fingerprint {each:#x}"
                for count, each in ((start.taken, start.fingerprint), (skipped[0], fingerprint))
            )
            raise EpochwiseError(
                f"The source has changed since the checkpoint: the pass had begun with {saved}, and now begins with "
                f"{found}. A source must be repeatable to resume in mid-epoch. Restore it, or resume from a "
                "checkpoint at the end of an epoch."
            )


def compare_ranks(facts: list[dict[str, Any]], vote: Vote, *, by_shards: bool) -> None:
    for name in sorted({name for each in facts for name in each}):
        values = [each.get(name) for each in facts]
        odd_ones = [rank for rank, value in enumerate(values) if value != values[0]]
        if not odd_ones or (by_shards and name == "batch size"):
            continue
        found = f"the {name} is {values[0]} on the one and {values[odd_ones[0]]} on the other"
        if name in ("batch size", "global batch size", "number of workers"):
            raise EpochwiseError(
                f"All ranks must cut their steps alike, but {vote.name([0])} and {vote.name(odd_ones)} do not: "
                f"{found}. Build the same loader on every rank."
            )
        raise order_differs(vote, odd_ones, f"({found})")


def compare_samples(samples: list[str | None], dataset_name: str) -> None:
    """An opaque dataset's items may be random, so a difference is not proof enough for an error."""
    if len(set(samples) - {None}) > 1:
        warn(
            f"{dataset_name} began with other items on one rank than on another. If it splits itself by rank or "
            "shuffles without a seed, this epoch has lost records: pass presharded=True, or seed it. If the items "
            "differ only by augmentation, pass key= to say what identifies one."
        )


def _change(saved: dict[str, Any], now: dict[str, Any]) -> str | None:
    name = next((name for name in saved if saved[name] != now.get(name)), None)
    return name and f"The {name} has changed since the checkpoint: it was {saved[name]}, and now it is {now.get(name)}."
