"""Reading a source whose keys are cheap: dealt here, loaded by the workers."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch

from epochwise.basics.messages import brief
from epochwise.cache.describe import Fingerprinter
from epochwise.loading.crew import Crew
from epochwise.loading.job import RecordFailed, Task, load_error, seeds_for
from epochwise.loading.plan import Plan
from epochwise.loading.reading import Reading
from epochwise.order.deal import Hand, deal
from epochwise.order.seeds import fold
from epochwise.ranks.lockstep import Batch
from epochwise.sources.kinds import Scanned
from epochwise.sources.recipe import Recipe
from epochwise.sources.samplers import generator_of


class ScannedReading(Reading):
    """This process deals keys, and the workers load them."""

    def __init__(self, data: Any, recipe: Recipe, plan: Plan, crew: Crew) -> None:
        super().__init__(data, recipe, plan, crew)
        assert isinstance(recipe.source, Scanned)
        self._source = recipe.source
        self._fingerprinter = Fingerprinter()
        self._fingerprint = 0
        self._sent: deque[tuple[Hand[Any], list[Any], int]] = deque()
        self._scan_error: Exception | None = None
        self._scanning = False
        self._hands = self._deal()

    def source_facts(self) -> dict[str, Any]:
        return super().source_facts() | {"source's length": self._source.length if self._source.indexed else None}

    def records_left(self) -> int:
        hands = [*(hand for hand, _, _ in self._sent), *self._hands]
        return sum(self._count(hand) for hand in hands)

    def _deal(self) -> Iterator[Hand[Any]]:
        start = self.plan.start
        if not start.begun:
            return self._lazily_dealt()
        count, keys = start.taken, self._scan()
        if not self.plan.one_source:
            hands = deal(keys, self.layout)
            for hand in islice(hands, start.steps):
                for position, key in enumerate(() if hand.dropped else hand.step, hand.start):
                    self._add_to_fingerprint(position, key)
            self.skipped = 0, self._fingerprint
            return hands
        if isinstance(keys, range) and self._source.record is None:
            self.skipped = min(count, len(keys)), 0
            return deal(keys[count:], self.layout, count, keys[: self.layout.ranks])
        rest, passed, spares = (key for key in keys), 0, []
        for passed, key in enumerate(islice(rest, count), 1):
            self._add_to_fingerprint(passed - 1, key)
            if passed <= self.layout.ranks:
                spares.append(key)
        self.skipped = passed, self._fingerprint
        return deal(rest if passed == count else (), self.layout, count, spares)

    def _lazily_dealt(self) -> Iterator[Hand[Any]]:
        yield from deal(self._scan(), self.layout)

    def _scan(self) -> Iterable[Any]:
        generator = generator_of(self.recipe.sampler)
        if generator is not None:  # the order is the sampler's own, so its state is the only way back to it
            if (saved := self.plan.start.sampler_state) is not None:
                generator.set_state(torch.frombuffer(bytearray.fromhex(saved), dtype=torch.uint8))
            self.sampler_state = generator.get_state().numpy().tobytes().hex()
        return self._source.scan(self.plan.start.number, self.plan.pass_seed)

    def _batches(self) -> Iterator[Batch]:
        for result in self._results(self._tasks()):
            hand, keys, fingerprint = self._sent.popleft()
            try:
                if result.error is not None:
                    raise result.error
                batch = self._finish(result.batch)
            except RecordFailed as failed:
                raise load_error(self._name(keys[failed.index]), failed.__cause__ or failed) from failed.__cause__
            batch.records, batch.taken, batch.fingerprint = self._count(hand), len(hand.step), fingerprint
            yield batch
        if self._scan_error is not None:
            raise self._scan_error

    def _tasks(self) -> Iterator[Task]:
        try:
            while (hand := self._next_hand()) is not None:
                for position, key in enumerate(hand.step, hand.start):
                    self._add_to_fingerprint(position, key)
                if hand.dropped:
                    self.dropped += self._count(hand)
                    continue
                places, keys = self._flattened(hand.own + hand.padding)
                self._sent.append((hand, keys, self._fingerprint))
                seeded = self._seeds and not self.recipe.ready_made
                yield Task(keys, seeds_for(self._record_seed, *places) if seeded else None)
        except Exception as error:  # the batches that are being loaded come first
            self._scan_error = error

    def _next_hand(self) -> Hand[Any] | None:
        self._scanning = True
        try:
            return next(self._hands, None)
        finally:
            self._scanning = False

    def _flattened(self, dealt: list[tuple[int, Any]]) -> tuple[list[tuple[int, ...]], list[Any]]:
        if self.recipe.grouped:
            pairs = [((position, index), key) for position, group in dealt for index, key in enumerate(group)]
            return [place for place, _ in pairs], [key for _, key in pairs]
        return [(position,) for position, _ in dealt], [key for _, key in dealt]

    def _add_to_fingerprint(self, position: int, key: Any) -> None:
        if self._source.record is not None:
            record = self._source.record(key)
            if self.plan.key is not None:
                record = list(map(self._identity, record)) if self.recipe.grouped else self._identity(record)
            self._fingerprint = fold(self._fingerprint, position, self._fingerprinter.text(record))

    def _identity(self, record: Any) -> Any:
        bare_index = self._source.indexed and isinstance(record, int)  # the dataset shows no record to apply it to
        return record if self.plan.key is None or bare_index else self.plan.key(record)

    def _count(self, hand: Hand[Any]) -> int:
        return sum(self.recipe.records_in(key) for _, key in hand.own)

    def _name(self, key: Any) -> str:
        record = key
        with contextlib.suppress(Exception):  # the index may be the very thing that is wrong
            if self._source.record is not None:
                record = self._source.record([key])[0] if self.recipe.grouped else self._source.record(key)
        if not self._source.indexed:
            return f"the record {brief(record)}"
        return f"record {key}" if record is key else f"record {key}, {brief(record)},"

    def stall_report(self) -> str:
        if self._scanning or not self._sent:
            return f"the training process is waiting for the source's next record.\n{self.workers.callers_stack()}"
        return super().stall_report()

    def _doing(self, worker: int) -> str:
        keys = self._sent[0][1]
        return f"loading {self._name(keys[min(self.workers.marks(worker)[0], len(keys) - 1)]).rstrip(',')}"
