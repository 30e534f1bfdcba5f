"""What dealing, seeding, the vote and the stall watch cost."""

import functools
import time
import tracemalloc

import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from monai import data as D
from monai import transforms as T
from monai.engines import SupervisedTrainer

from common import Figure, interleaved, on_ranks, timed
from epochwise import PipelineHandler, Stream, prepare

STEPS, BATCH = 100, 4


class Slow(torch.nn.Linear):
    """Waits 20 ms, as a host does for its GPU."""

    def forward(self, values):
        time.sleep(0.02)
        return super().forward(values)


def sample(record):
    return {"image": torch.ones(8), "label": torch.ones(1)}


def step_time(handler):
    records = [{"path": f"/data/scan{index}.nii.gz"} for index in range(STEPS * BATCH * 2)]
    dataset = D.IterableDataset(records if handler else records[dist.get_rank() :: 2], T.Compose([sample]))
    network = torch.nn.parallel.DistributedDataParallel(Slow(8, 1))
    optimizer, loader = torch.optim.SGD(network.parameters(), 0.01), D.DataLoader(dataset, batch_size=BATCH)
    handlers = [PipelineHandler(**handler)] if handler else []
    trainer = SupervisedTrainer(
        "cpu", 1, loader, network, optimizer, torch.nn.MSELoss(), train_handlers=handlers, decollate=False
    )
    ends = []
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: ends.append(time.perf_counter()))
    trainer.run()
    return (ends[-6] - ends[10]) / (len(ends) - 16)


def loop_step_time(prepared):
    records = [{"path": f"/data/scan{index}.nii.gz"} for index in range(STEPS * BATCH * 2)]
    loader = D.DataLoader(D.Dataset(records if prepared else records[dist.get_rank() :: 2], sample), batch_size=BATCH)
    network = torch.nn.parallel.DistributedDataParallel(Slow(8, 1))
    optimizer, ends = torch.optim.SGD(network.parameters(), 0.01), []
    for batch in prepare(loader, network=network) if prepared else loader:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(network(batch["image"]), batch["label"]).backward()
        optimizer.step()
        ends.append(time.perf_counter())
    return (ends[-6] - ends[10]) / (len(ends) - 16)


def compare_loops():
    return interleaved({each: functools.partial(loop_step_time, each) for each in (False, True)}, 11)


def compare_steps():
    options = {"stock": None, "ours": {"seed": 0}, "unwatched": {"warn_after": None}}
    return interleaved({name: functools.partial(step_time, each) for name, each in options.items()}, 11)


class Draw(T.RandomizableTransform):
    def __call__(self, record):
        return self.R.rand()


def one_pass(count, *, handler=True):
    stream = Stream(lambda: ({"path": f"/data/scan{index}.nii.gz"} for index in range(count)), Draw(), shuffle=1000)
    engine = Engine(lambda engine, batch: None)
    if handler:
        PipelineHandler().attach(engine)
    return timed(lambda: engine.run(D.DataLoader(stream, batch_size=32)))


def peak_memory(count):
    tracemalloc.start()
    one_pass(count)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def measure():
    steps = on_ranks(2, compare_steps)
    yield Figure("Step of a stock trainer on 2 ranks, split by hand", steps["stock"] * 1000, "ms")
    yield Figure("Step with PipelineHandler, against that", steps["ours"] / steps["stock"], "x")
    yield Figure("Step with the stall watch, against none", steps["ours"] / steps["unwatched"], "x")
    loops = on_ranks(2, compare_loops)
    yield Figure("Step of a stock loop on 2 ranks, split by hand", loops[False] * 1000, "ms")
    yield Figure("Step with prepare, against that", loops[True] / loops[False], "x")
    passes = {
        "stock": lambda: one_pass(20_000, handler=False),
        "few": lambda: one_pass(20_000),
        "many": lambda: one_pass(200_000),
    }
    seconds = interleaved(passes, 3)
    yield Figure(
        "Dealing, fingerprinting and seeding, per record", (seconds["few"] - seconds["stock"]) / 20_000 * 1e6, "µs"
    )
    yield Figure("Time for 200,000 records, against 20,000", seconds["many"] / seconds["few"], "x")
    yield Figure("Peak Python memory for them, against 20,000", peak_memory(200_000) / peak_memory(20_000), "x")
