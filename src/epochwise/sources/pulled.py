"""What the sources that each worker reads for itself have in common: this process asks them for batches in turn."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from epochwise.order.steps import Batch
from epochwise.sources.protocol import Cursor, Loading, RecordFailed, Result, Task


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
            try:
                yield loading.finish(batch)
            except RecordFailed as failed:
                names = [f"the record at {place}" for place in batch.places]
                raise failed.named(names.__getitem__) from failed.__cause__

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
