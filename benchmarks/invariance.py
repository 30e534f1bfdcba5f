"""What `invariant=True` costs on 2 ranks: for a 3D UNet with dropout and a batch-wise Dice, and for DenseNet121."""

import functools
import statistics
import time
from itertools import pairwise

import torch
import torch.distributed as dist
from ignite.engine import Events
from monai.data import DataLoader
from monai.engines import SupervisedTrainer
from monai.losses import DiceCELoss
from monai.networks.nets import DenseNet121, UNet

from common import Figure, interleaved, on_ranks
from epochwise import PipelineHandler

STEPS, SETTLING_STEPS, ROUNDS = 7, 4, 9  # epochwise looks for stray layers in steps 1, 2, 4, 8 and so on.


def unet():
    """The network, its loss, one case, and the batch size of a rank."""
    network = UNet(3, 1, 3, (16, 32, 64, 128), (2, 2, 2), num_res_units=2, norm="batch", dropout=0.1)
    case = {"image": torch.rand(1, 64, 64, 64), "label": torch.randint(3, (1, 64, 64, 64)).float()}
    return network, DiceCELoss(to_onehot_y=True, softmax=True, batch=True), case, 2


def densenet():
    case = {"image": torch.rand(1, 64, 64), "label": torch.tensor(1)}
    return DenseNet121(2, 1, 6), torch.nn.CrossEntropyLoss(), case, 16


def step_time(network, loss, case, batch_size, invariant):
    cases = [case] * STEPS * batch_size * (dist.get_world_size() if invariant else 1)
    loader, optimizer = DataLoader(cases, batch_size=batch_size), torch.optim.Adam(network.parameters())
    handlers = [PipelineHandler(invariant=True)] if invariant else []
    trainer = SupervisedTrainer("cpu", 1, loader, network, optimizer, loss, train_handlers=handlers, decollate=False)
    ends = []
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: ends.append(time.perf_counter()))
    trainer.run()
    return statistics.mean(end - start for start, end in pairwise(ends[SETTLING_STEPS - 1 :]))


def compare(job):
    network, *rest = job()
    network = torch.nn.parallel.DistributedDataParallel(network)
    return interleaved({each: functools.partial(step_time, network, *rest, each) for each in (False, True)}, ROUNDS)


def measure():
    for name, job in (("3D UNet", unet), ("DenseNet121", densenet)):
        seconds = on_ranks(2, compare, job)
        yield Figure(f"{name}: step of a stock trainer under DDP", seconds[False] * 1000, "ms")
        yield Figure(f"{name}: step with invariant=True, against that", seconds[True] / seconds[False], "x")
