"""With `invariant=True`, real networks train as in one process. Without draws, the oracle is a stock trainer."""

import copy
import functools
import itertools

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.metrics import Loss, RunningAverage
from monai import losses
from monai.data import DataLoader, Dataset, MetaTensor
from monai.engines import SupervisedTrainer
from monai.networks.layers import DropPath
from monai.networks.nets import SegResNet, SwinUNETR, UNet
from torch import nn
from torch.utils.checkpoint import checkpoint

from epochwise import GlobalLoss, PipelineHandler, ResumeHandler, per_sample, prepare
from support.ranks import rank, run_ranks, world
from support.toys import Sample, gap, outcome, records, trainer_for, wrapped

COUNT, BATCH = 7, 6  # the last step leaves all ranks but one empty


def scan(record, shape=(8, 8, 8), dtype=torch.float64):
    generator = torch.Generator().manual_seed(record["id"])
    image = torch.rand(1, *shape, generator=generator, dtype=dtype) * (1 + record["id"])
    return {"image": MetaTensor(image), "label": MetaTensor((image * 3).long().clamp(max=2).to(dtype))}


def unet(dropout=0.0):
    return UNet(3, 1, 3, (4, 8, 8), (2, 2), num_res_units=1, norm="batch", dropout=dropout)


def swin(**options):
    drops = {"drop_rate": 0.1, "attn_drop_rate": 0.1, "dropout_path_rate": 0.2}
    return SwinUNETR(1, 3, depths=(1, 1, 1, 1), feature_size=12, window_size=4, spatial_dims=2, **drops, **options)


def state_of(network):
    whole = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in network.state_dict().values())
    return torch.cat([each.double().flatten() for each in whole])


def contrastive(pred, label):
    """It depends on the order of the samples, too."""
    features = pred.as_subclass(torch.Tensor).mean((2, 3, 4))
    return (features @ features.roll(1, 0).T).logsumexp(1).mean()


def masked(pred, label):
    return nn.functional.cross_entropy(pred, label[:, 0].long(), ignore_index=2)


DICE = {"to_onehot_y": True, "softmax": True, "batch": True}
WEIGHTS = torch.tensor([0.2, 1.0, 3.0], dtype=torch.float64)
LOSSES = {
    "DiceCE": lambda: losses.DiceCELoss(**DICE),
    "weighted": lambda: losses.DiceCELoss(weight=WEIGHTS, **DICE),
    "squared": lambda: losses.DiceLoss(squared_pred=True, **DICE),
    "Tversky": lambda: losses.TverskyLoss(**DICE),
    "generalized": lambda: losses.GeneralizedDiceLoss(**DICE),
    "sum": lambda: losses.DiceLoss(to_onehot_y=True, softmax=True, reduction="sum"),
    "by sample": lambda: losses.DiceCELoss(to_onehot_y=True, softmax=True),
    "masked": lambda: masked,
    "contrastive": lambda: contrastive,
}
NETWORKS = {
    "UNet": unet,
    "dropout": functools.partial(unet, 0.2),
    "SegResNet": lambda: SegResNet(3, 4, 1, 3, 0.3, norm="batch", blocks_down=(1, 1), blocks_up=(1,)),
    "SwinUNETR": swin,
    "checkpointed": functools.partial(swin, use_checkpoint=True),
}


def train(network="UNet", loss="DiceCE", *, how="engine", saves=None, crash=None):
    torch.manual_seed(1)
    bare, criterion = NETWORKS[network]().double(), LOSSES[loss]()
    torch.manual_seed(10 + rank())
    shape = (64, 64) if isinstance(bare, SwinUNETR) else (8, 8, 8)
    loader = DataLoader(Dataset(records(COUNT), functools.partial(scan, shape=shape)), batch_size=BATCH // world())
    net = nn.parallel.DistributedDataParallel(bare, find_unused_parameters=shape[0] > 8) if world() > 1 else bare
    optimizer, logged = torch.optim.SGD(net.parameters(), 0.05, momentum=0.9), []
    if how == "loop":
        prepared = prepare(loader, network=net, invariant=True, seed=3)
        for _ in range(2):
            for batch in prepared:
                optimizer.zero_grad()
                value = GlobalLoss(criterion)(net(batch["image"]), batch["label"])
                value.backward()
                optimizer.step()
                logged.append(prepared.step_loss(value))
    else:
        handlers = [] if how == "stock" else [PipelineHandler(invariant=True, seed=3)]
        handlers += [ResumeHandler(saves, every=1)] if saves else []
        trainer = SupervisedTrainer(
            "cpu", 2, loader, net, optimizer, criterion, train_handlers=handlers, decollate=False
        )
        trainer.add_event_handler(Events.ITERATION_STARTED, lambda: 1 / (trainer.state.iteration != crash))
        trainer.add_event_handler(
            Events.ITERATION_COMPLETED, lambda: logged.append(trainer.state.output["loss"].item())
        )
        trainer.run()
        assert trainer.loss_function is criterion
    assert not any("forward" in vars(each) or each._forward_pre_hooks for each in net.modules())
    return state_of(bare), torch.tensor([float(each) for each in logged], dtype=torch.float64)


def train_with_each_loss(ways):
    return {(loss, how): outcome(train, loss=loss, how=how) for loss, how in zip(LOSSES, itertools.cycle(ways))}


@pytest.mark.parametrize("ways", [("engine", "loop"), pytest.param(("loop", "engine"), marks=pytest.mark.slow)])
def test_batch_norm_and_losses_over_the_batch_equal_a_stock_trainer(ways):
    expected = {loss: train(loss=loss, how="stock") for loss in LOSSES}
    for found in run_ranks(3, train_with_each_loss, ways, seconds=150):
        gaps = {case: max(map(gap, result, expected[case[0]])) for case, (result, _) in found.items()}
        assert {case: each for case, each in gaps.items() if not each < 1e-7} == {}
        assert [said for _, said in found.values() if said] == []


def train_each_network():
    return {name: outcome(train, name, how="loop" if name == "dropout" else "engine") for name in NETWORKS}


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_dropout_does_not_depend_on_the_layout(count):
    expected = train_each_network()
    assert gap(expected["SwinUNETR"][0][0], expected["checkpointed"][0][0]) < 1e-7
    for found in run_ranks(count, train_each_network, seconds=150):
        assert {name: (gap(found[name][0][0], expected[name][0][0]) < 1e-7, found[name][1]) for name in found} == (
            dict.fromkeys(NETWORKS, (True, []))
        )


def test_a_resume_with_a_resize(tmp_path):
    run_ranks(3, train, "dropout", saves=tmp_path, crash=4, may_fail=True)
    assert gap(run_ranks(2, train, "dropout", saves=tmp_path)[1][0], train("dropout")[0]) < 1e-7


def train_compiled(compiled):
    torch.manual_seed(1)
    bare = nn.Sequential(nn.Conv3d(1, 3, 1), nn.BatchNorm3d(3), nn.Dropout(0.2)).double()
    network, loss = wrapped(bare), GlobalLoss(LOSSES["DiceCE"]())
    optimizer = torch.optim.SGD(bare.parameters(), 0.05)

    def step(image, label):
        return loss(network(image + per_sample(torch.rand_like, image)), label)

    step = torch.compile(step, backend="aot_eager") if compiled else step
    loader = DataLoader(Dataset(records(COUNT), scan), batch_size=BATCH // world())
    for batch in prepare(loader, network=network, invariant=True, seed=3):
        optimizer.zero_grad()
        step(batch["image"].as_tensor(), batch["label"].as_tensor()).backward()
        optimizer.step()
    return state_of(bare)


def test_a_compiled_step_equals_one_process():
    found, said = run_ranks(2, outcome, train_compiled, True)[1]
    assert (gap(found, train_compiled(False)) < 1e-7, said) == (True, [])


def normalise(autocast):
    """Values of about 1000 with a spread of 1, where a sum of squares in float32 has no digit left."""
    values = 1000 + torch.randn(5, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    values = values - 1000 * autocast
    torch.manual_seed(0)
    bare = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.Conv2d(3, 1, 1))
    network = wrapped(bare)
    for batch in prepare(DataLoader(list(values), batch_size=6 // world()), network=network, invariant=world() > 1):
        with torch.autocast("cpu", enabled=autocast):
            loss = (network(batch).float() - batch[:, :1].detach().sub(values.mean())).square().mean()
        loss.backward()
    return bare[1].running_var, bare[1].weight.grad


@pytest.mark.parametrize(("autocast", "tolerance"), [(False, 1e-3), (True, 3e-2)])
def test_batch_norm_is_sound_in_float32_and_under_autocast(autocast, tolerance):
    torch.testing.assert_close(
        run_ranks(2, normalise, autocast)[0], normalise(autocast), rtol=tolerance, atol=tolerance
    )


@pytest.mark.filterwarnings("error:epochwise")
@pytest.mark.parametrize(
    "make",
    [nn.Dropout, nn.Dropout1d, nn.AlphaDropout, nn.FeatureAlphaDropout, functools.partial(nn.Dropout, inplace=True)],
)
def test_the_rate_is_right_and_no_mask_comes_twice(make):
    layers, masks = nn.ModuleList([make(0.3), make(0.3)]), []
    loader = prepare(DataLoader(range(6), batch_size=4), network=layers, invariant=True)
    for _ in range(2):
        for batch in loader:
            for layer in (*layers, *layers):
                masks += (layer(input=torch.ones(len(batch), 400, 2)) <= 0).flatten(1).tolist()
    assert len(set(map(tuple, masks))) == len(masks) == 48
    assert torch.tensor(masks).float().mean().item() == pytest.approx(0.3, abs=0.015)


def test_a_layer_gets_its_keyword_arguments_by_name():
    class Affine(nn.Dropout):
        def forward(self, values, shift=0, scale=1):
            return super().forward(values) * scale + shift

    layer = Affine(0.5)
    for _ in prepare(DataLoader(range(4), batch_size=4), network=layer, invariant=True):
        assert layer(scale=3, values=torch.ones(4, 50)).unique().tolist() == [0, 6]
        assert layer(torch.ones(4, 50), scale=3).unique().tolist() == [0, 6]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_call_gets_the_mask_that_it_had(reentrant):
    layers = nn.Sequential(nn.Dropout(0.5), DropPath(0.5))
    for _ in prepare(DataLoader(range(32), batch_size=32), network=layers, invariant=True):
        values = torch.ones(32, 50, requires_grad=True)
        result = checkpoint(layers, checkpoint(layers, values, use_reentrant=reentrant), use_reentrant=reentrant)
        twin = copy.deepcopy(layers)
        result.sum().backward()
    assert torch.equal(values.grad, result)
    assert 0 < result.any(1).sum() < 32
    assert twin.eval()(values) is values


def draw_noise():
    loader, noise = (
        prepare(DataLoader(range(7), batch_size=6 // world()), network=nn.Identity(), invariant=True, seed=1),
        [],
    )
    for batch in loader:
        values = per_sample(torch.randn_like, batch.double()) + per_sample(
            lambda x: torch.randint(99, (len(x),)), batch
        )
        noise += [] if loader.filler else values.tolist()
    return loader.gather(noise)


@pytest.mark.filterwarnings("error:epochwise")
def test_per_sample_draws_do_not_depend_on_the_layout():
    assert run_ranks(3, draw_noise) == [draw_noise()] * 3
    assert len(set(draw_noise())) == 7


@pytest.mark.parametrize(
    ("network", "run"),
    [
        (nn.Identity(), lambda net: torch.rand(1)),
        (nn.TransformerEncoderLayer(4, 2), lambda net: net(torch.ones(2, 2, 4))),
    ],
)
def test_what_cannot_be_invariant_is_said_once(network, run):
    loader = prepare(DataLoader(range(4), batch_size=2), network=network, invariant=True)
    _, said = outcome(lambda: [run(network) for _ in range(2) for _ in loader])
    assert ["global random generator has moved" in text for text in said] == [True]


def log_losses():
    trainer = trainer_for(DataLoader(Dataset(records(7), Sample()), batch_size=6 // world()), PipelineHandler())
    RunningAverage(output_transform=lambda output: output["loss"]).attach(trainer, "mean")
    average = RunningAverage(Loss(nn.L1Loss(), lambda output: (output["pred"], output["label"])))
    average.required_output_keys = ("pred", "label")
    average.attach(trainer, "of a metric")
    plain, logged = Engine(lambda engine, batch: batch.double().mean().item()), []
    PipelineHandler(network=nn.Identity()).attach(plain)
    for engine in (trainer, plain):
        engine.add_event_handler(
            Events.ITERATION_COMPLETED, lambda e: logged.extend([e.state.step_loss, *e.state.metrics.values()])
        )
    trainer.run(), plain.run(DataLoader(range(11), batch_size=6 // world()))
    return [float(each) for each in logged] if rank() == 0 else None


def test_the_logged_loss_and_running_averages_are_those_of_one_process():
    assert run_ranks(3, log_losses)[0] == pytest.approx(log_losses())
