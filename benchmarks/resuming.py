"""Time to the first batch when resuming at 90% of an epoch of 100 full-size volumes."""

import itertools

from ignite.engine import Engine, Events
from monai import data as D

from common import Figure, pipeline, timed, volumes
from epochwise import PipelineHandler, Stream


def run_until(iteration, transform, checkpoint=None):
    engine = Engine(lambda engine, batch: None)
    PipelineHandler(seed=0).attach(engine)
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=iteration), lambda: engine.terminate())
    if checkpoint is not None:
        engine.load_state_dict(checkpoint)
    engine.run(loader(transform), max_epochs=2)
    return engine.state_dict()


def loader(transform):
    data = volumes(100)
    return D.DataLoader(Stream(lambda: iter(data), transform, shuffle=16))


def measure():
    checkpoint = run_until(90, None)
    resumed = timed(lambda: run_until(91, pipeline(), checkpoint))
    replayed = timed(lambda: next(itertools.islice(loader(pipeline()), 90, None)))
    yield Figure("First batch after a resume at 90%", resumed, "s")
    yield Figure("Faster than replaying the loader", replayed / resumed, "x")
