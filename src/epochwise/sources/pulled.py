"""What the sources that each worker reads for itself have in common: this process asks them for batches in turn."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from epochwise.order.steps import Batch, Place
from epochwise.sources.protocol import Cursor, Loading, RecordFailed, Result, Task, name_failures


class PullCursor(Cursor):
    seeks = False  # without a position that is common to the readers, batches are loaded again and thrown away

    def readers(self) -> list[Any]:
        """One for each worker."""
        raise NotImplementedError

    def receive(self, result: Result, worker: int) -> None:
        self.dropped += result.dropped or 0
        if not self.config.shared:
            result.batch.origins, result.batch.taken = [], 0

    def batches(self, loading: Loading) -> Iterator[Batch]:
        for batch in islice(self._pull(loading), 0 if self.seeks else self.config.start.steps, None):
            yield self.finish(batch, loading)

    def finish(self, batch: Batch, loading: Loading) -> Batch:
        def name(index: int) -> str:
            return self.name(batch.places[index])

        try:
            batch = loading.finish(batch)
        except RecordFailed as failed:
            raise failed.named(name) from failed.__cause__
        name_failures(batch, name)
        return batch

    def name(self, place: Place) -> str:
        return f"item {place[-1]}"

    def _pull(self, loading: Loading) -> Iterator[Batch]:
        ended: set[int] = set()

        def tasks() -> Iterator[Task]:
            yield from (Task(reader=reader) for reader in self.readers())
            while len(ended) < self.workers:
                yield Task()

        for number, result in enumerate(loading.results(tasks())):
            if result.error is not None:
                raise result.error
            self.receive(result, number % self.workers)
            if result.ended:
                ended.add(number % self.workers)
            elif result.dropped is None:
                yield result.batch
