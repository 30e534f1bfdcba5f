"""A GPU job stops and goes on, with each tensor back on its rank's device of the type that it was on."""

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from ignite.metrics import Metric
from monai.handlers import IgniteMetricHandler
from monai.metrics import MAEMetric
from torch import nn

from epochwise import PipelineHandler, ResumeHandler, prepare
from support.gpu_jobs import Job
from support.gpus import needs_two_gpus, own_gpu, run_on_gpus
from support.toys import weights


class Average:
    """A moving average of the weights that assigns its state, with a count that lives on the CPU."""

    def __init__(self, network):
        self.state = {"weights": weights(network), "updates": torch.zeros(2)}

    def update(self, network):
        self.state = {
            "weights": self.state["weights"].lerp(weights(network), 0.5),
            "updates": self.state["updates"] + 1,
        }

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class SumOnTheGpu(Metric):
    """Its `_device` is the CPU, but its sum is where the outputs are."""

    def reset(self):
        self.sums = 0

    def update(self, output):
        self.sums = self.sums + output[0].sum(0)

    def compute(self):
        dist.all_reduce(total := self.sums.clone())
        return total.item()


def job_with_dropout():
    torch.manual_seed(0)
    layers = (nn.Flatten(), nn.Linear(6, 5), nn.Dropout(0.5), nn.Linear(5, 1))
    job = Job(autocast=torch.float16, fused=True, layers=layers).build()
    parts = {"optimizer": job.optimizer, "scaler": job.scaler, "average": Average(job.network)}
    return job, parts


def outcome(job, parts, scores):
    state = parts["average"].state
    assert [state["weights"].device, state["updates"].device] == [own_gpu(), torch.device("cpu")]
    return job.result().tolist(), state["weights"].tolist(), state["updates"].tolist(), scores


def with_an_engine(folder, crash):
    job, parts = job_with_dropout()

    def step(engine, batch):
        1 / (engine.state.iteration != crash)
        job.step(batch, job.loss)
        parts["average"].update(job.network)
        images, labels = job.pair(batch)
        return images[:, 0, :1], labels

    trainer = Engine(step)
    SumOnTheGpu().attach(trainer, "sum")
    IgniteMetricHandler(MAEMetric(), save_details=False).attach(trainer, "on the GPU")
    on_the_cpu = IgniteMetricHandler(MAEMetric(), output_transform=lambda pair: [x.cpu() for x in pair])
    on_the_cpu.attach(trainer, "on the CPU")
    trainer.state.device = own_gpu() if torch.cuda.current_device() else None
    PipelineHandler(network=job.network).attach(trainer)
    ResumeHandler(folder, every=1, parts={"network": job.network, **parts}).attach(trainer)
    trainer.add_event_handler(Events.STARTED, lambda: vars(trainer.state).setdefault("metric_details", {}))
    trainer.run(job.loader, max_epochs=2)
    return outcome(job, parts, dict(trainer.state.metrics))


def with_a_loop(folder, crash):
    job, parts = job_with_dropout()
    progress = {"steps": 0, "losses": torch.zeros(2, device=own_gpu())}
    loader = prepare(job.loader, network=job.network)
    loader.resume(folder, every=1, parts={"progress": progress, **parts})
    with loader:
        for _ in loader.epochs(2):
            for batch in loader:
                1 / (progress["steps"] + 1 != crash)
                progress["losses"] += job.step(batch, job.loss).detach()
                progress["steps"] += 1
                parts["average"].update(job.network)
    return outcome(job, parts, progress["losses"].tolist())


@pytest.mark.parametrize("train", [with_an_engine, with_a_loop])
@pytest.mark.parametrize(
    ("ranks", "first_gpu"),
    [(1, 0), (2, 0), pytest.param(1, 1, marks=needs_two_gpus), pytest.param(2, 1, marks=needs_two_gpus)],
)
def test_a_job_goes_on_as_if_it_had_not_stopped_also_on_another_gpu(tmp_path, train, ranks, first_gpu):
    expected = run_on_gpus(ranks, train, tmp_path / "whole", None)
    stopped = run_on_gpus(ranks, train, tmp_path / "stopped", 5, may_fail=True)
    assert all("ZeroDivisionError" in each.traceback for each in stopped)
    assert run_on_gpus(ranks, train, tmp_path / "stopped", None, first_gpu=first_gpu) == expected


def draws(folder, crash):
    job, found = Job().build(), []
    loader = prepare(job.loader, network=job.network)
    loader.resume(folder, every=1, parts={"optimizer": job.optimizer})
    for batch in loader:
        if len(found) == crash:
            break
        found.append(torch.rand((), device=own_gpu()).item())
        job.step(batch, job.loss)
    dist.barrier()
    return found


def test_a_rank_that_is_new_does_not_repeat_the_jobs_first_draws(tmp_path):
    (before,) = run_on_gpus(1, draws, tmp_path, 1)
    everything = [*before, *(draw for later in run_on_gpus(2, draws, tmp_path, None) for draw in later)]
    assert len(everything) == len(set(everything)) >= 3
