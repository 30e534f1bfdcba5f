"""The base for sources that each worker reads by itself. The training process asks the workers for batches in turn."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from epochwise.order.steps import Place
from epochwise.sources.protocol import Cursor
from epochwise.sources.tasks import Arrival, Fetched, Reader, Result, RunTasks, Task


class PullCursor(Cursor):
    # Whether the readers can skip to a saved position. If not, a resume loads the earlier batches again and drops them.
    seeks = False

    def readers(self) -> Sequence[Reader]:
        """One for each worker."""
        raise NotImplementedError

    def receive(self, result: Result, worker: int) -> None:
        """Take note of a result, even of one that makes no step."""
        self.dropped += result.dropped or 0

    def steps_from(self, results: Iterator[Result]) -> Iterator[Fetched]:
        """Each batch of each worker is one step."""
        steps = (result.fetched for result in results if not result.ended and result.dropped is None)
        return islice(steps, 0 if self.seeks else self.config.start.steps, None)

    def name(self, place: Place) -> str:
        return f"item {place[-1]}"

    def arrivals(self, run: RunTasks) -> Iterator[Arrival]:
        return map(self._arrival, self.steps_from(self._results(run)))

    def _arrival(self, fetched: Fetched) -> Arrival:
        places = fetched.places
        if not self.config.split.shared:
            fetched = replace(fetched, origins=(), taken=0)
        return Arrival(fetched, lambda index: self.name(places[index]))

    def _results(self, run: RunTasks) -> Iterator[Result]:
        """Yield one result from each worker in turn, until all of them have ended."""
        ended: set[int] = set()

        def tasks() -> Iterator[Task]:
            yield from (Task(reader=reader) for reader in self.readers())
            while len(ended) < self.workers:
                yield Task()

        for number, result in enumerate(run(tasks())):
            if result.error is not None:
                raise result.error
            self.receive(result, number % self.workers)
            if result.ended:
                ended.add(number % self.workers)
            yield result
