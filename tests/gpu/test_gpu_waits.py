"""A step makes the host wait for the device no more often than the same stock job does."""

from itertools import pairwise

import pytest
import torch
from ignite.engine import Events
from monai.losses import DiceCELoss
from torch import nn

from epochwise import GlobalLoss, PipelineHandler, ResumeHandler, prepare
from support.gpu_jobs import Job
from support.gpus import NCCL, host_waits, own_gpu, run_on_gpus


class Segmentation(Job):
    def pair(self, batch, *_, **__):
        images = super().pair(batch)[0].view(-1, 1, 2, 3)
        return images, (images > 0).to(images.dtype)


def waits_by_step(way, invariant, folder):
    """Those from the start of each step to the start of the next, in the second epoch."""
    layers = (nn.Conv2d(1, 3, 1), nn.BatchNorm2d(3), nn.Dropout(0.2), nn.Conv2d(3, 2, 1))
    loss = DiceCELoss(to_onehot_y=True, softmax=True, batch=True, weight=torch.tensor([1.0, 2.0], device=own_gpu()))
    job = Segmentation(records=19, autocast=torch.float16, fused=True, layers=layers, loss=loss).build()
    totals = []
    with host_waits() as waits:

        def note():
            totals.append(waits.copy())

        if way.endswith("engine"):
            ours = [PipelineHandler(invariant=invariant), ResumeHandler(folder)]
            trainer = job.trainer(*(ours if way == "engine" else []))
            trainer.add_event_handler(Events.ITERATION_STARTED, note)
            trainer.add_event_handler(Events.ITERATION_COMPLETED(lambda _, number: number == 10), note)
            trainer.run()
        else:
            loader = prepare(job.loader, network=job.network, invariant=invariant) if way == "loop" else job.loader
            for number, batch in enumerate(each for _ in range(2) for each in loader):
                note()
                value = job.step(batch, GlobalLoss(loss) if way == "loop" and invariant else loss)
                if way == "loop":
                    loader.step_loss(value)
                if number == 9:
                    note()
    return [later - earlier for earlier, later in pairwise(totals[5:11])]


@pytest.mark.parametrize("way", ["engine", "loop"])
@pytest.mark.parametrize(
    ("backend", "invariant"), [(NCCL, False), (NCCL, True), (None, True), (f"cpu:gloo,cuda:{NCCL}", True)]
)
def test_no_step_waits_more_often_than_a_stock_step(tmp_path, way, backend, invariant):
    (stock, *_), _ = run_on_gpus(2, waits_by_step, f"stock {way}", False, tmp_path)
    for steps in run_on_gpus(2, waits_by_step, way, invariant, tmp_path, backend=backend):
        assert len(steps) == 5, "the last of them is short"
        if way == "engine":
            del steps[3]  # A checkpoint is saved before the last step.
        assert all(each.total() <= stock.total() for each in steps), (steps, stock)


def wait_twice():
    values = torch.ones(3, device=own_gpu())
    with host_waits() as waits:
        (values * 2).sum().item()
        values.cpu()
    return waits.total()


def test_waits_are_counted():
    assert run_on_gpus(1, wait_twice) == [2]
