"""Any number of ranks trains and scores on GPUs as one stock process does."""

import math

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.metrics import MeanAbsoluteError
from monai.data import DataLoader, Dataset
from monai.engines import IterationEvents
from monai.handlers import IgniteMetricHandler
from monai.metrics import MAEMetric
from torch import nn

from epochwise import PipelineHandler, prepare
from support.gpu_jobs import Job, with_a_loop, with_an_engine, without_epochwise
from support.gpus import own_gpu, run_on_gpus
from support.ranks import rank, world
from support.toys import Sample, gap, model, records, weights

both_ways = pytest.mark.parametrize("train", [with_an_engine, with_a_loop])


def assert_like_one_process(train, job, ranks, tolerance):
    (expected,) = run_on_gpus(1, without_epochwise, job)
    for found in run_on_gpus(ranks, train, job):
        assert gap(found, expected) < tolerance
    return expected


@both_ways
@pytest.mark.parametrize(
    ("ranks", "job", "tolerance"),
    [
        pytest.param(1, Job(), 1e-12, id="one rank"),
        pytest.param(2, Job(), 1e-12, id="uneven ranks"),
        pytest.param(2, Job(records=9), 1e-12, id="a rank without a record"),
        pytest.param(2, Job(fused=True), 1e-12, id="a fused optimizer"),
        pytest.param(2, Job(autocast=torch.float16), 1e-3, id="float16"),
        pytest.param(2, Job(autocast=torch.float16, fused=True, records=9), 1e-3, id="float16 and fused"),
        pytest.param(2, Job(autocast=torch.bfloat16), 5e-3, id="bfloat16"),
    ],
)
def test_the_weights_are_those_of_one_process(train, ranks, job, tolerance):
    expected = assert_like_one_process(train, job, ranks, tolerance)
    assert gap(expected, weights(model())) > 10 * tolerance, "it has trained"


def mean_of_outputs(outputs, labels):
    return outputs.float().mean() + 0 * labels.sum()


@both_ways
@pytest.mark.parametrize(("count", "ranks"), [(1, 2), (5, 4)])
def test_a_short_step_does_not_overflow_where_one_process_does_not(train, count, ranks):
    """A step with one sample has a gradient of 2**15 in float16. Times the weight of its rank, that is infinite."""
    layers = (nn.Flatten(), nn.Tanh(), nn.Linear(6, 1))  # Inputs under 1 keep the weights' gradients finite.
    job = Job(records=count, epochs=1, autocast=torch.float16, scale=2.0**15, layers=layers, loss=mean_of_outputs)
    expected = assert_like_one_process(train, job, ranks, 1e-4)
    assert gap(expected, weights(layers[2])) > 0.01, "one process has not skipped the step"


class Tempered(nn.Module):
    """A loss with a parameter, which is in none of the engine's networks."""

    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.ones(()))

    def forward(self, outputs, labels):
        return (outputs.float() * self.factor - labels).square().mean()


def gradient_of_the_losses_parameter():
    job = Job(records=3, epochs=1, autocast=torch.float16, loss=Tempered().to(own_gpu())).build()
    job.trainer(PipelineHandler()).run()
    return job.loss.factor.grad.item()


def test_under_a_scaler_a_parameter_outside_the_networks_gets_the_whole_weight_too():
    (expected,) = run_on_gpus(1, gradient_of_the_losses_parameter)
    assert sum(run_on_gpus(2, gradient_of_the_losses_parameter)) / 2 == pytest.approx(expected, rel=1e-2)


def with_a_late_penalty(way):
    """The step adds a penalty on the weights after it has shown its loss."""
    job = Job(records=7, epochs=1, autocast=torch.float16).build()

    def step(engine, batch):
        images, labels = job.pair(batch)
        job.optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            engine.state.output = {"loss": job.loss(job.network(images), labels)}
        engine.fire_event(IterationEvents.LOSS_COMPLETED)
        loss, penalty = engine.state.output["loss"], sum(each.square().sum() for each in job.network.parameters())
        scale = engine.scaler.scale
        if way == "scaled together":
            scale(loss + penalty).backward()
        elif way == "scaled by hand":
            (scale(loss) + penalty * engine.scaler.get_scale()).backward()
        else:
            scale(loss).backward()
            scale(penalty).backward()
        engine.fire_event(IterationEvents.BACKWARD_COMPLETED)
        engine.scaler.step(job.optimizer)
        engine.scaler.update()
        return engine.state.output

    job.trainer(*[PipelineHandler()] * (world() > 1), iteration_update=step).run()
    return job.result()


@pytest.mark.parametrize("way", ["scaled together", "scaled by hand", "in a second pass"])
def test_under_a_scaler_a_term_that_is_added_late_counts_once(way):
    (expected,) = run_on_gpus(1, with_a_late_penalty, way)
    assert all(gap(found, expected) < 1e-3 for found in run_on_gpus(2, with_a_late_penalty, way))


def gradient_at_the_input():
    """As a gradient penalty takes it: scaled, and at a tensor that is no leaf. Returns it as found and as expected."""
    job, pairs = Job(records=3, epochs=1, autocast=torch.float16).build(), []

    def step(engine, batch):
        inputs = job.pair(batch)[0].requires_grad_() * 2
        (scaled,) = torch.autograd.grad(engine.scaler.scale(inputs.square().sum()), inputs)
        pairs.append((scaled.cpu() / job.scale, 2 * inputs.detach().cpu()))

    job.trainer(PipelineHandler(), iteration_update=step).run()
    return pairs


def test_under_a_scaler_the_gradient_at_any_tensor_has_the_scalers_own_scale():
    for ((found, expected),) in run_on_gpus(2, gradient_at_the_input):
        assert gap(found, expected) < 1e-6


def spread_of_errors(outputs, labels):
    """It needs the whole batch, so the ranks exchange its arguments."""
    return (outputs - labels).square().sum().sqrt()


class OnWholeNumbers(Job):
    def pair(self, batch, *_, **__):
        images, labels = super().pair(batch)
        return images, (labels * 3).to(torch.int16)


def with_batch_norm(*more):
    return nn.Flatten(), nn.Linear(6, 5), nn.BatchNorm1d(5), *more, nn.Linear(5, 1)


@both_ways
@pytest.mark.parametrize("kind", [Job, OnWholeNumbers])
def test_invariant_with_batch_norm_and_a_loss_over_the_whole_batch(train, kind):
    job = kind(invariant=True, layers=with_batch_norm(), loss=spread_of_errors)
    assert_like_one_process(train, job, 2, 1e-9)


@both_ways
@pytest.mark.parametrize(("autocast", "tolerance"), [(None, 1e-9), (torch.float16, 5e-3)])
def test_invariant_dropout_is_the_same_on_any_ranks(train, autocast, tolerance):
    job = Job(invariant=True, layers=with_batch_norm(nn.Dropout(0.5)), autocast=autocast)
    (expected,) = run_on_gpus(1, train, job)
    assert all(gap(found, expected) < tolerance for found in run_on_gpus(2, train, job))
    job.layers[3].p = 0
    assert gap(run_on_gpus(1, train, job)[0], expected) > 10 * tolerance, "the dropout matters"


def pair_on_the_gpu(batch):
    return batch["image"][:, 0, :1].to(own_gpu()), batch["label"].to(own_gpu())


def scores(count):
    loader = DataLoader(Dataset(records(count), Sample()))
    evaluator = Engine(lambda engine, batch: pair_on_the_gpu(batch))
    MeanAbsoluteError(device=own_gpu()).attach(evaluator, "ignite")
    IgniteMetricHandler(MAEMetric(), save_details=False).attach(evaluator, "monai")
    PipelineHandler(uneven="free").attach(evaluator)
    evaluator.run(loader)

    prepared, metric, errors = prepare(loader, uneven="free"), MAEMetric(), []
    for batch in prepared:
        errors += metric(*pair_on_the_gpu(batch))
    gathered, total = prepared.gather(errors), prepared.gather(metric).aggregate()
    assert [each.device for each in (*gathered, total)] == [own_gpu()] * (count + 1)
    return [*map(float, evaluator.state.metrics.values()), total.item()], [each.item() for each in gathered]


@pytest.mark.parametrize(("ranks", "count"), [(1, 5), (2, 5), (2, 1)])
def test_metrics_on_the_device_cover_each_record_once_and_stay_there(ranks, count):
    samples = [Sample()(each) for each in records(count)]
    expected = [(each["image"][0, 0] - each["label"]).abs().item() for each in samples]
    for means, errors in run_on_gpus(ranks, scores, count):
        assert means == pytest.approx([sum(expected) / count] * 3, rel=1e-6)
        assert errors == pytest.approx(expected, rel=1e-6)


def logged_losses(first):
    """Rank 0 alone reads, from step `first` on. The others go on to wait for it in DDP."""
    trainer, logged = Job(records=39).build().trainer(PipelineHandler()), []

    @trainer.on(Events.ITERATION_COMPLETED)
    def log():
        if rank() == 0 and trainer.state.iteration >= first:
            logged.append(float(trainer.state.step_loss))

    trainer.run()
    return logged, float(trainer.state.step_loss)


@pytest.mark.parametrize("first", [3, math.inf])
def test_one_rank_may_read_the_loss_of_all_ranks(first):
    ((expected, last),) = run_on_gpus(1, logged_losses, first)
    (logged, own_last), (_, others_last) = run_on_gpus(2, logged_losses, first)
    assert [*logged, own_last, others_last] == pytest.approx([*expected, last, last], rel=1e-9)
