"""For each kind of loss, any number of ranks gives the gradient of one stock process, or an error."""

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine
from monai.data import DataLoader, Dataset
from monai.engines import IterationEvents, SupervisedTrainer
from monai.losses import DiceCELoss, DiceLoss
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from epochwise import EpochwiseError, GlobalLoss, PipelineHandler, Stream, prepare
from epochwise.engines.roles import _sums
from support.ranks import run_ranks, world
from support.toys import Sample, gap, model, outcome, records, weights, wrapped


def data(count, *, sized=True):
    dataset = Dataset(records(count), Sample()) if sized else Stream(lambda: iter(records(count)), Sample())
    return DataLoader(dataset, batch_size=6 // world())


def summed(errors, batch):
    return errors.sum()


def by_boxes(errors, batch):
    """As in detection, each record has a number of boxes of its own."""
    boxes = (batch["id"] % 3 + 1).sum().double()
    if world() > 1:
        dist.all_reduce(boxes)
    return errors.sum() / (boxes / world())


def mean_and_log(errors, batch):
    if world() > 1:
        dist.all_reduce(errors.detach().sum())
    return errors.mean()


def train(loss_of, count, options, sized=True):
    """The weights and the steps' losses, or the step that raised and its error. `options=None` is the stock loop."""
    network, losses = wrapped(model()), []
    optimizer = torch.optim.SGD(network.parameters(), 0.01)
    loader = data(count, sized=sized)
    loader = loader if options is None else prepare(loader, network=network, **options)

    def run():
        for batch in loader:
            optimizer.zero_grad()
            loss = loss_of((network(batch["image"]) - batch["label"]).square(), batch)
            loss.backward()
            optimizer.step()
            losses.append(loss.item() if options is None else float(loader.step_loss(loss)))

    error, _ = outcome(run)
    return (len(losses) + 1, error) if error else (weights(network), losses)


EXACT = [(summed, 13, "sum"), (summed, 17, "sum"), (by_boxes, 17, "global"), (mean_and_log, 13, "mean")]
EXACT += [(by_boxes, 12, None), (by_boxes, 18, "global")]


def train_each():
    return [train(loss_of, count, {"reduction": reduction}) for loss_of, count, reduction in EXACT]


@pytest.mark.parametrize("ranks", [2, 3])
def test_each_reduction_gives_one_stock_process(ranks):
    for results in run_ranks(ranks, train_each):
        for (found, losses), (loss_of, count, _) in zip(results, EXACT, strict=True):
            expected, expected_losses = train(loss_of, count, None)
            assert gap(found, expected) < 1e-9
            assert losses == pytest.approx(expected_losses)


@pytest.mark.parametrize(
    ("count", "options", "sized", "step", "message"),
    [
        (17, {}, True, 1, "has 3 + 2 samples on its ranks. If the loss is divided by a count from all ranks"),
        (17, {}, False, 3, "pass reduction='global'"),
        (13, {"reduction": "global"}, True, 1, "a step has 1 + 0 on its ranks. Pass drop_last=True"),
        (13, {"reduction": "global"}, False, 3, "a step has 1 + 0"),
    ],
)
def test_what_cannot_be_exact_is_an_error_as_soon_as_it_is_known(count, options, sized, step, message):
    for found, error in run_ranks(2, train, by_boxes, count, options, sized):
        assert found == step
        assert message in error


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = model(norm=True).eval()  # DDP broadcasts its buffers, which is no collective of the user's.

    def forward(self, batch, loss_of):
        return loss_of((self.inner(batch["image"]) - batch["label"]).square(), batch)


def compute_the_loss_inside(loss_of, compiled):
    network = wrapped(Detector())

    def step(batch):
        network(batch, loss_of).backward()

    step = torch.compile(step, backend="eager") if compiled else step
    return outcome(lambda: [step(batch) for batch in prepare(data(17), network=network)])[0]


def test_a_collective_inside_the_network_is_seen_too():
    assert all("pass reduction='global'" in each for each in run_ranks(2, compute_the_loss_inside, by_boxes, False))


class Counting(nn.Module):
    """It returns a loss for each sample, divided by a count of all ranks or of its own."""

    def __init__(self, kind, over_ranks):
        super().__init__()
        self.inner, self.over_ranks = model(norm=kind == "synced"), over_ranks

    def forward(self, batch):
        count = torch.tensor(float(len(batch["id"])))
        if self.over_ranks:
            dist.all_reduce(count)
        return (self.inner(batch["image"]) - batch["label"]).square() / count


def count_inside(kind, over_ranks):
    network = Counting(kind, over_ranks)
    if kind == "sharded":
        mesh = init_device_mesh("cpu", (world(),))
        fully_shard(network.inner, mesh=mesh)
        fully_shard(network, mesh=mesh)
    else:
        network = wrapped(network)
    if kind == "synced":  # DDP refuses this layer on a CPU, where only `invariant` can run it.
        nn.SyncBatchNorm.convert_sync_batchnorm(network.module)
    loader = prepare(data(17), network=network, invariant=kind == "synced")
    return outcome(lambda: [network(batch).sum().backward() for batch in loader])[0]


def count_inside_each():
    return [count_inside(kind, over_ranks) for over_ranks in (False, True) for kind in ("plain", "synced", "sharded")]


def test_a_collective_inside_any_network_is_seen_whatever_it_returns():
    for results in run_ranks(2, count_inside_each):
        assert results[:3] == [[None] * 3] * 3
        assert all("pass reduction='global'" in each for each in results[3:])


class Talking(nn.SyncBatchNorm):
    """It runs a collective on a CPU, as torch's layer does on a GPU."""

    def forward(self, values):
        dist.all_reduce(torch.zeros(1))
        return values


def train_with_a_synced_layer():
    network = wrapped(model())
    network.module.append(Talking(1, affine=False, track_running_stats=False))
    optimizer = torch.optim.SGD(network.parameters(), 0.01)
    trainer = SupervisedTrainer(
        "cpu", 1, data(17), network, optimizer, nn.MSELoss(), train_handlers=[PipelineHandler()]
    )
    trainer.run()
    return trainer.state.data_report["records"]


def test_the_collectives_of_sync_batch_norm_are_not_the_users():
    assert run_ranks(2, train_with_a_synced_layer) == [17, 17]


def validate_before_the_step():
    network, trained = wrapped(model()), []
    for batch in prepare(data(17), network=network):
        with torch.no_grad():
            dist.all_reduce(network(batch["image"]).sum())
        network(batch["image"]).mean().backward()
        trained += batch["id"].tolist()
    return trained


def test_a_validation_before_the_forward_pass_is_no_part_of_the_loss():
    first, second = run_ranks(2, validate_before_the_step)
    assert sorted(first + second) == list(range(17))


def test_a_compiled_step_without_a_collective_runs():
    assert run_ranks(2, compute_the_loss_inside, summed, True, seconds=120) == [[None] * 3] * 2


def over_all_ranks(errors, batch):
    return GlobalLoss(torch.sum)(errors)


def test_the_collectives_of_epochwise_are_not_the_users():
    expected, _ = train(summed, 17, None)
    assert all(gap(found, expected) < 1e-9 for found, _ in run_ranks(2, train, over_all_ranks, 17, {}))


def train_a_trainer(options):
    network = wrapped(model())
    optimizer, handlers = torch.optim.SGD(network.parameters(), 0.01), [PipelineHandler(**options)] if options else []
    trainer = SupervisedTrainer(
        "cpu", 1, data(13), network, optimizer, nn.MSELoss(reduction="sum"), train_handlers=handlers, decollate=False
    )
    trainer.run()
    return weights(network)


def train_trainers():
    return [train_a_trainer({"seed": 0}), train_a_trainer({"invariant": True})]


def test_a_trainers_loss_says_that_it_sums():
    expected = train_a_trainer(None)
    assert all(gap(found, expected) < 1e-9 for results in run_ranks(2, train_trainers) for found in results)


def divide_the_sum(where, reduction):
    def divide(engine):
        engine.state.output["loss"] = engine.state.output["loss"] / len(engine.state.output["image"])

    def step(engine, batch):
        (engine.loss_function(engine.network(batch[0]), batch[1]) / len(batch[0])).backward()

    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    loader = torch.utils.data.DataLoader([(torch.ones(1), torch.zeros(1))] * 4, batch_size=2)
    kind = type("Own", (SupervisedTrainer,), {"_iteration": lambda _, *args: step(*args)} if where == "method" else {})
    options = {"iteration_update": step if where == "function" else None, "decollate": False}
    optimizer, loss = torch.optim.SGD(layer.parameters(), 0), nn.MSELoss(reduction="sum")
    trainer = kind("cpu", 1, loader, wrapped(layer), optimizer, loss, **options)
    PipelineHandler(reduction=reduction).attach(trainer)
    if where == "handler":
        trainer.add_event_handler(IterationEvents.LOSS_COMPLETED, divide)
    trainer.run()
    return layer.weight.grad.item()


def divide_everywhere():
    places = ("function", "method", "handler")
    for where in places:
        with pytest.raises(EpochwiseError, match="reduction='mean' if you divide"):
            divide_the_sum(where, None)
    return [divide_the_sum(where, "mean") for where in places]


def test_a_sum_that_the_users_code_could_change_needs_the_users_word():
    assert run_ranks(2, divide_everywhere) == [[2, 2, 2]] * 2


class Averaged(nn.Sequential):
    pass


def test_only_a_known_loss_says_that_it_sums():
    engine = Engine(print)
    losses = [nn.L1Loss(reduction="sum"), DiceCELoss(reduction="sum"), nn.L1Loss(), print]
    losses += [DiceLoss(reduction="sum", batch=True), Averaged(nn.L1Loss(reduction="sum"))]
    assert [vars(engine).update(loss_function=each) or _sums(engine) for each in losses] == [True] * 2 + [False] * 4


def add_a_term_after_the_event(backward):
    network = wrapped(nn.Linear(1, 1, bias=False).double())
    nn.init.ones_(network.module.weight if world() > 1 else network.weight)

    def step(engine, batch):
        values = network(batch)
        engine.state.output = {"loss": values.mean()}
        engine.fire_event(IterationEvents.LOSS_COMPLETED)
        backward(engine.state.output["loss"] + values.square().mean())

    engine = Engine(step)
    engine.register_events(*IterationEvents)
    PipelineHandler(network=network).attach(engine)
    engine.run(DataLoader(torch.tensor([[1.0], [2.0], [6.0]]).double(), batch_size=4 // world()))
    return next(network.parameters()).grad.item()


def add_terms():
    return [add_a_term_after_the_event(each) for each in (lambda loss: loss.backward(), torch.autograd.backward)]


def test_a_term_that_is_added_after_loss_completed_gets_its_weight():
    assert run_ranks(2, add_terms) == [[pytest.approx((1 + 2 + 6 + 2 * (1 + 4 + 36)) / 3)] * 2] * 2


def penalise_in_a_second_pass(prepared):
    network = wrapped(model())
    optimizer = torch.optim.SGD(network.parameters(), 0.01)
    for batch in prepare(data(13), network=network) if prepared else data(13):
        optimizer.zero_grad()
        (network(batch["image"]) - batch["label"]).square().mean().backward()
        sum(each.square().sum() for each in network.parameters()).backward()
        optimizer.step()
    return weights(network)


def test_a_pass_that_ddp_does_not_average_gets_no_weight():
    expected = penalise_in_a_second_pass(False)
    assert all(gap(found, expected) < 1e-9 for found in run_ranks(2, penalise_in_a_second_pass, True))


def test_another_reduction_is_refused():
    with pytest.raises(ValueError, match="reduction must be 'mean', 'sum' or 'global', got 'none'"):
        prepare([1], reduction="none")
