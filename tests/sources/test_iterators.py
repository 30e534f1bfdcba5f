"""An iterator goes on where an epoch has left it, and loses none of the records that were read ahead."""

import logging

import numpy as np
import pytest
import torch
from ignite.engine import Events

from epochwise import EpochwiseError, PipelineHandler, prepare
from support.toys import echo, flat, watch


class Logging:
    def __init__(self, count):
        self.count, self.next = count, 0

    def __iter__(self):
        logging.getLogger(__name__).debug("iterating")
        return self

    def __next__(self):
        if self.next == self.count:
            raise StopIteration
        self.next += 1
        return self.next


class Rewinding(Logging):
    def __iter__(self):
        self.next = 0
        return self


def cut_after_two_steps(data, *handlers, **options):
    engine = echo(*handlers)
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), engine.terminate_epoch)
    seen = watch(engine)
    engine.run(data, max_epochs=2, **options)
    return seen


def test_an_iterator_that_logs_gives_what_it_gives_without_epochwise():
    found = cut_after_two_steps(Logging(99), PipelineHandler(), epoch_length=4)
    assert found == cut_after_two_steps(Logging(99), epoch_length=4) == [[1, 2], [3, 4, 5, 6]]
    assert flat(cut_after_two_steps(Logging(5), PipelineHandler())) == [1, 2, 3, 4, 5]


def test_an_iterator_that_rewinds_is_an_error_whose_remedy_works():
    data = Rewinding(4)
    with pytest.raises(EpochwiseError, match=r"starts again when it is iterated.*restart="):
        cut_after_two_steps(data, PipelineHandler())
    assert cut_after_two_steps(data, PipelineHandler(restart=lambda: data)) == [[1, 2], [1, 2, 3, 4]]


def refilled(buffer, copy):
    for number in range(4):
        buffer[:] = number
        yield {"image": copy(buffer)}


@pytest.mark.parametrize("buffer", [torch.zeros(2), np.zeros(2)])
def test_a_source_that_reuses_its_buffer_is_an_error(buffer):
    assert [int(batch["image"][0]) for batch in prepare(refilled(buffer, lambda each: each + 0))] == [0, 1, 2, 3]
    with pytest.raises(EpochwiseError, match="Yield a copy"):
        list(prepare(refilled(buffer, lambda each: each[:])))
