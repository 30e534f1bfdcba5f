"""What the stand-in cannot show: a GPU that lags behind its host, waits inside NCCL, and FSDP2's own streams."""

import logging
import os
import time

import pytest
import torch
from ignite.engine import Engine, Events
from monai.data import DataLoader, Dataset
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from epochwise import PipelineHandler, prepare
from support.gpu_jobs import Job, with_a_loop, without_epochwise
from support.gpus import needs_a_real_gpu, own_gpu, run_on_gpus
from support.ranks import rank, world
from support.toys import chunks, gap, model

pytestmark = needs_a_real_gpu


def keep_the_gpu_busy():
    torch.cuda._sleep(100_000_000)  # cycles, which is about 50 ms


def volume(number):
    return {"id": number, "image": torch.full((1, 96, 96, 96), float(number))}


def copy_behind_a_busy_gpu(workers):
    loader = DataLoader(Dataset(range(40), volume), batch_size=2, num_workers=workers, pin_memory=True)
    copies = []
    for batch in prepare(loader):
        keep_the_gpu_busy()
        copies.append((batch["id"].tolist(), batch["image"].to(own_gpu(), non_blocking=True)))
    return [(number, image.unique().tolist()) for ids, images in copies for number, image in zip(ids, images)]


@pytest.mark.parametrize("workers", [0, 2])
def test_no_batch_is_overwritten_while_its_copy_waits_for_the_gpu(workers):
    assert run_on_gpus(1, copy_behind_a_busy_gpu, workers) == [[(number, [number]) for number in range(40)]]


def losses_behind_a_busy_gpu():
    def step(engine, batch):
        keep_the_gpu_busy()
        return batch.pin_memory().to(own_gpu(), non_blocking=True).double().mean()

    engine, losses = Engine(step), []
    PipelineHandler(network=torch.nn.Identity()).attach(engine)
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: losses.append(engine.state.step_loss))
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=8), lambda: rank() == 0 and float(losses[-1]))
    engine.run(DataLoader(Dataset(range(57)), batch_size=2))
    return [float(each) for each in losses]


def test_no_loss_is_read_before_the_gpu_has_computed_it():
    expected = [sum(step) / len(step) for step in chunks(range(57), 4)]
    assert run_on_gpus(2, losses_behind_a_busy_gpu) == [pytest.approx(expected)] * 2


def skip_a_backward_pass(folder):
    def note_and_exit(entry):
        (folder / f"{rank()}.log").write_text(entry.getMessage())
        time.sleep(3)  # The other rank gives its report meanwhile.
        os._exit(1)

    logging.getLogger("epochwise").addFilter(note_and_exit)
    job = Job(records=24).build()
    with prepare(job.loader, network=job.network) as loader:
        for number, batch in enumerate(loader):
            images, labels = job.pair(batch)
            loss = job.loss(job.network(images), labels)
            if (number, rank()) != (5, 1):
                loss.backward()
            loss.item()


def test_a_wait_inside_nccl_is_reported(tmp_path):
    run_on_gpus(2, skip_a_backward_pass, tmp_path, may_fail=True)
    assert "These ranks seem to wait for each other" in (tmp_path / "1.log").read_text()


class Sharded(Job):
    def build(self):
        super().build()
        self.network = model().to(own_gpu())
        for module in (self.network[1], self.network):
            fully_shard(module, mesh=init_device_mesh("cuda", (world(),)))
        self.optimizer = torch.optim.SGD(self.network.parameters(), 0.05, momentum=0.5)
        return self

    def result(self):
        return torch.cat([each.full_tensor().detach().flatten() for each in self.network.parameters()]).cpu()


@pytest.mark.parametrize("count", [9, 11])
def test_fsdp2_trains_as_one_process_does(count):
    (expected,) = run_on_gpus(1, without_epochwise, Job(records=count))
    assert all(gap(found, expected) < 1e-9 for found in run_on_gpus(2, with_a_loop, Sharded(records=count)))
