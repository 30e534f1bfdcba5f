"""Small datasets, transforms and engines that the tests share."""

import io
import os
import random
import tarfile
import threading
import warnings
from inspect import signature
from pathlib import Path

import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events
from monai import transforms as T
from monai.engines import SupervisedTrainer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset, get_worker_info

from epochwise import EpochwiseError
from epochwise.cache.checks import checking
from support.ranks import world

needs_max_iters = pytest.mark.skipif("max_iters" not in signature(Engine.run).parameters, reason="too old an Ignite")
needs_accumulation = pytest.mark.skipif(
    "accumulation_steps" not in signature(SupervisedTrainer).parameters, reason="too old a MONAI"
)


def plain(batch):
    batch = batch["id"] if isinstance(batch, dict) else batch
    return batch.tolist() if hasattr(batch, "tolist") else batch


def flat(batches):
    return [record for batch in batches for record in batch]


def watch(engine):
    """A list that gets one list per epoch, of the batches that were not fillers."""
    epochs = []
    engine.add_event_handler(Events.EPOCH_STARTED, lambda: epochs.append([]))

    @engine.on(Events.ITERATION_STARTED)
    def note():
        if not getattr(engine.state, "filler", False):
            epochs[-1].append(plain(engine.state.batch))

    return epochs


def reports(engine):
    found = []
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: found.append(engine.state.data_report))
    return found


def echo(*handlers):
    """An engine that returns its batch."""
    engine = Engine(lambda engine, batch: batch)
    for handler in handlers:
        handler.attach(engine)
    return engine


def batches_of(data, *handlers, epochs=1):
    engine = echo(*handlers)
    found = []
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: found.append(engine.state.output))
    engine.run(data, max_epochs=epochs)
    return found


def interleaved(by_rank):
    """The steps of one epoch as one process would see them, from each rank's batches."""
    steps = []
    for step in range(max(map(len, by_rank))):
        batches = [each[step] for each in by_rank if step < len(each)]
        steps.append([batch[row] for row in range(len(batches[0])) for batch in batches if row < len(batch)])
    return steps


class Numbers(IterableDataset):
    """An opaque dataset of unknown length that splits itself between workers."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        worker = get_worker_info()
        return iter(range(self.count)[worker.id :: worker.num_workers] if worker else range(self.count))


class Log(T.Transform):
    """Notes each call in a file, from any process. It leaves out the calls by which a cache checks itself."""

    def __init__(self, path):
        self.path = str(path)

    def __call__(self, record):
        if checking.is_on:
            return record
        name = record["id"] if isinstance(record, dict) else record
        with open(self.path, "a") as file:
            file.write(f"{int(name)} {os.getpid()} {threading.get_ident()}\n")
        return record


def logged(path, column=0):
    lines = Path(path).read_text().splitlines() if Path(path).exists() else []
    return sorted(int(line.split()[column]) for line in lines)


def records(count):
    return [{"id": index} for index in range(count)]


class Sample(T.Transform):
    """Makes the same small float64 image and label for an id every time."""

    def __call__(self, record):
        values = torch.from_numpy(np.random.RandomState(record["id"]).randn(1, 6))
        return {"id": record["id"], "image": values, "label": values.sum(1).sin()}


def jitter(image):
    return image + (torch.rand(1, dtype=image.dtype) + np.random.rand() + random.random()) / 10


def augmented():
    """Randomness of every kind: nested, chosen, inner, and from each global generator."""
    noise = {"keys": "image", "prob": 1.0, "dtype": np.float64}
    return T.Compose(
        [
            Sample(),
            T.Compose([T.RandGaussianNoised(**noise), T.RandFlipd("image", prob=0.5, spatial_axis=0)]),
            T.OneOf([T.RandGaussianNoised(mean=1.0, **noise), T.RandShiftIntensityd("image", 0.5, prob=1.0)]),
            T.SomeOf([T.RandGaussianNoised(mean=-1.0, **noise), T.RandFlipd("image", prob=1.0)], num_transforms=1),
            T.Lambdad("image", jitter),
            T.EnsureTyped("image", dtype=torch.float64, track_meta=False),
        ]
    )


def model(*, norm=False):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        middle = [torch.nn.BatchNorm1d(5)] if norm else []
        layers = [torch.nn.Flatten(), torch.nn.Linear(6, 5), *middle, torch.nn.Tanh(), torch.nn.Linear(5, 1)]
        return torch.nn.Sequential(*layers).double()


def wrapped(network):
    return DistributedDataParallel(network) if world() > 1 else network


def weights(network):
    return torch.cat([parameter.detach().flatten() for parameter in network.parameters()])


def adam(network):
    return torch.optim.Adam(network.parameters(), 0.05)


def trainer_for(loader, *handlers, epochs=3, network=None, **options):
    network = wrapped(network or model())
    loss = options.pop("loss_function", torch.nn.MSELoss())
    return SupervisedTrainer(
        "cpu", epochs, loader, network, adam(network), loss, train_handlers=list(handlers), decollate=False, **options
    )


def plain_loop(epochs, *, window=1):
    """The oracle: one process, no engine. `epochs` holds lists of steps, and a step is a list of samples."""
    network = model()
    optimizer = adam(network)
    for steps in epochs:
        for number, samples in enumerate(steps, 1):
            images, labels = (torch.stack([sample[key] for sample in samples]) for key in ("image", "label"))
            (torch.nn.functional.mse_loss(network(images), labels) / window).backward()
            if number % window == 0 or number == len(steps):
                optimizer.step()
                optimizer.zero_grad()
    return weights(network)


def samples_for(epochs_of_ids):
    return [[[Sample()({"id": each}) for each in step] for step in steps] for steps in epochs_of_ids]


def chunks(items, size):
    items = list(items)
    return [items[start : start + size] for start in range(0, len(items), size)]


def gap(first, second):
    return (first - second).abs().max().item()


def resume(checkpoint, data, *handlers):
    engine = echo(*handlers)
    seen = watch(engine)
    engine.load_state_dict(checkpoint)
    engine.run(data)
    return seen


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


class Unsplit(IterableDataset):
    def __init__(self, start=0):
        self.start = start

    def __iter__(self):
        return iter(range(self.start, self.start + 4))


def outcome(function, *args, **kwargs):
    """What a call returns, or else the text of its `EpochwiseError`, and epochwise's warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function(*args, **kwargs)
        except EpochwiseError as error:
            result = str(error)
    return result, [str(each.message) for each in caught if "epochwise:" in str(each.message)]


def write_tars(folder, shards):
    """A file `N.cls` that holds N, for each number of each shard."""
    paths = []
    for shard, numbers in enumerate(shards):
        paths.append(str(folder / f"{shard}.tar"))
        with tarfile.open(paths[-1], "w") as archive:
            for number in numbers:
                member = tarfile.TarInfo(f"{number}.cls")
                member.size = len(str(number))
                archive.addfile(member, io.BytesIO(str(number).encode()))
    return paths
