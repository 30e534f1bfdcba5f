"""Tar files that are too big for each rank to scan, under Ignite's launcher.

    python examples/tar_shards.py [URL]

URL is a folder as fsspec names it, such as s3://bucket/shards. If it holds no tar files, some are written to it.
It needs the `remote` extra.
"""

import argparse
import tempfile

import fsspec
import ignite.distributed as idist
import numpy as np
import torch
import webdataset
from ignite.engine import Events, create_supervised_trainer
from torch.utils.data import DataLoader

import epochwise

SIZES = [40, 3, 0, 25, 17, 31, 8, 12]


def list_shards(url):
    storage, folder = fsspec.url_to_fs(url)
    return [storage.unstrip_protocol(path) for path in sorted(storage.glob(f"{folder}/*.tar"))]


def write_shards(url):
    generator = np.random.default_rng(0)
    for shard, size in enumerate(SIZES):
        with fsspec.open(f"{url}/{shard:03}.tar", "wb") as file, webdataset.TarWriter(file) as archive:
            for index in range(size):
                archive.write({"__key__": f"{shard:03}-{index:05}", "bin": generator.random(4, np.float32).tobytes()})


def read(shard, **options):
    with fsspec.open(shard, **options) as file:
        members = webdataset.tariterators.tar_file_expander([{"url": shard, "stream": file}])
        yield from webdataset.tariterators.group_by_keys(members)


def decode(sample):
    values = torch.frombuffer(bytearray(sample["bin"]), dtype=torch.float32)
    return values, values.sum(0, keepdim=True)


def train(local_rank, shards):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(idist.device()))
    trainer = create_supervised_trainer(
        model, torch.optim.SGD(model.parameters(), 0.1), torch.nn.MSELoss(), idist.device()
    )
    epochwise.PipelineHandler(network=model, seed=0).attach(trainer)
    if idist.get_rank() == 0:
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: print(trainer.state.data_report))
    stream = epochwise.Stream.from_shards(shards, read, decode, shuffle=16, lanes=4, retries=6)
    trainer.run(DataLoader(stream, batch_size=4), max_epochs=3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", nargs="?", help="default: a temporary folder")
    backend = "nccl" if torch.cuda.device_count() >= 2 else "gloo"  # NCCL needs a GPU for each rank.
    with tempfile.TemporaryDirectory() as folder, idist.Parallel(backend, nproc_per_node=2) as launcher:
        url = (parser.parse_args().url or folder).rstrip("/")
        if not list_shards(url):
            write_shards(url)
        launcher.run(train, list_shards(url))
