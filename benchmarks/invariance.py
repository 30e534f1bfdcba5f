"""What `invariant=True` costs: a 3D UNet with BatchNorm, dropout and a batch-wise Dice, on 2 ranks."""

import functools
import time

import torch
import torch.distributed as dist
from ignite.engine import Events
from monai.data import DataLoader
from monai.engines import SupervisedTrainer
from monai.losses import DiceCELoss
from monai.networks.nets import UNet

from common import Figure, interleaved, on_ranks
from epochwise import PipelineHandler

STEPS, BATCH, SIZE = 3, 2, (64, 64, 64)


def step_time(network, invariant):
    case = {"image": torch.rand(1, *SIZE), "label": torch.randint(3, (1, *SIZE)).float()}
    loader = DataLoader([case] * STEPS * BATCH * (dist.get_world_size() if invariant else 1), batch_size=BATCH)
    optimizer, loss = torch.optim.Adam(network.parameters()), DiceCELoss(to_onehot_y=True, softmax=True, batch=True)
    handlers = [PipelineHandler(invariant=True)] if invariant else []
    trainer = SupervisedTrainer("cpu", 1, loader, network, optimizer, loss, train_handlers=handlers, decollate=False)
    ends = []
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: ends.append(time.perf_counter()))
    trainer.run()
    return (ends[-1] - ends[0]) / (STEPS - 1)


def compare():
    unet = UNet(3, 1, 3, (16, 32, 64, 128), (2, 2, 2), num_res_units=2, norm="batch", dropout=0.1)
    network = torch.nn.parallel.DistributedDataParallel(unet)
    return interleaved({each: functools.partial(step_time, network, each) for each in (False, True)}, 11)


def measure():
    seconds = on_ranks(2, compare)
    yield Figure("Step of a stock trainer under DDP", seconds[False] * 1000, "ms")
    yield Figure("Step with invariant=True, against that", seconds[True] / seconds[False], "x")
