"""Tar files that are too big for each rank to scan, under Ignite's launcher: python examples/tar_shards.py"""

import io
import tarfile
import tempfile
from pathlib import Path

import ignite.distributed as idist
import numpy as np
import torch
from ignite.engine import Events, create_supervised_trainer
from torch.utils.data import DataLoader

import epochwise

SIZES = [40, 3, 0, 25, 17, 31, 8, 12]


def write_shards(folder):
    generator = np.random.default_rng(0)
    for shard, size in enumerate(SIZES):
        with tarfile.open(folder / f"{shard:03}.tar", "w") as archive:
            for index in range(size):
                data = generator.random(4, np.float32).tobytes()
                member = tarfile.TarInfo(f"{index:05}.bin")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


def read(shard):
    with tarfile.open(shard, "r|") as archive:
        for member in archive:
            yield archive.extractfile(member).read()


def decode(data):
    values = torch.frombuffer(bytearray(data), dtype=torch.float32)
    return values, values.sum(0, keepdim=True)


def train(local_rank, folder):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    trainer = create_supervised_trainer(model, torch.optim.SGD(model.parameters(), 0.1), torch.nn.MSELoss())
    epochwise.PipelineHandler(network=model, seed=0).attach(trainer)
    if idist.get_rank() == 0:
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: print(trainer.state.data_report))
    stream = epochwise.Stream.from_shards(sorted(folder.glob("*.tar")), read, decode, shuffle=16)
    trainer.run(DataLoader(stream, batch_size=4), max_epochs=3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, idist.Parallel("gloo", nproc_per_node=2) as launcher:
        write_shards(Path(folder))
        launcher.run(train, Path(folder))
