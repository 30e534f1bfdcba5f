"""Any layout of real ranks and workers trains as a plain loop in one process does."""

import logging
import math

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from monai import transforms as T
from monai.data import DataLoader, Dataset, list_data_collate
from monai.engines import GanTrainer, IterationEvents, SupervisedEvaluator
from monai.handlers import LrScheduleHandler, MeanAbsoluteError, ValidationHandler, from_engine
from monai.losses import DiceLoss
from torch.nn.parallel import DistributedDataParallel

from epochwise import EpochHandler, EpochwiseError, PipelineHandler, ShardHandler, Stream
from support.ranks import rank, run_ranks, world
from support.toys import (
    Sample,
    adam,
    augmented,
    batches_of,
    chunks,
    echo,
    flat,
    gap,
    interleaved,
    model,
    needs_accumulation,
    plain_loop,
    records,
    reports,
    samples_for,
    trainer_for,
    watch,
    weights,
    wrapped,
)

GLOBAL_BATCH = 12
LENGTHS = [29, 2, 13, 24]  # a short step, fewer records than ranks, a single extra record, an even split


def loader_of(kind, workers, **options):
    if kind == "stream":
        dataset = Stream(lambda epoch: iter(records(LENGTHS[epoch - 1])), augmented(), shuffle=8)
    else:
        dataset, options["shuffle"] = Dataset(records(LENGTHS[0]), augmented()), True
    return DataLoader(dataset, batch_size=GLOBAL_BATCH // world(), num_workers=workers, **options)


def train_each_way(worker_counts):
    results = {}
    for kind in ("stream", "map"):
        for workers in worker_counts:
            torch.manual_seed(7 if rank() == 0 else 100 + rank())  # rank 0's seed is the one that counts
            loader = loader_of(kind, workers, persistent_workers=workers == 3)
            trainer = trainer_for(loader, PipelineHandler(cache=workers == 2), epochs=4)
            images = []
            trainer.add_event_handler(Events.ITERATION_STARTED, note_images, images)
            trainer.run()
            results[kind, workers] = weights(trainer.network), images
    return results


def note_images(engine, images):
    images.append([] if engine.state.filler else engine.state.batch["image"].flatten(1).tolist())


QUICK_LAYOUTS = [(1, [3]), (2, [0, 2]), (3, [1]), (4, [0])]  # ranks, and the numbers of workers for them
OTHER_LAYOUTS = [(1, [0, 1, 2]), (2, [1, 3]), (3, [0, 2, 3]), (4, [1, 2, 3])]


@pytest.mark.parametrize(
    ("count", "worker_counts"),
    [*QUICK_LAYOUTS, *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in OTHER_LAYOUTS)],
)
def test_every_layout_sees_the_same_steps_and_ends_with_the_same_weights(count, worker_counts):
    by_rank = run_ranks(count, train_each_way, worker_counts)
    for kind in ("stream", "map"):
        engine, epochs = echo(PipelineHandler(seed=7)), []
        engine.add_event_handler(Events.EPOCH_STARTED, lambda _, epochs=epochs: epochs.append([]))
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda e, epochs=epochs: epochs[-1].append(e.state.batch))
        engine.run(loader_of(kind, 0, collate_fn=list), max_epochs=4)
        lengths = LENGTHS if kind == "stream" else LENGTHS[:1] * 4
        assert [sorted(each["id"] for each in flat(epoch)) for epoch in epochs] == [list(range(n)) for n in lengths]
        images = [[sample["image"].flatten().tolist() for sample in step] for step in flat(epochs)]
        assert len({tuple(image) for image in flat(images)}) == sum(lengths), "each draw is new"
        for workers in worker_counts:
            found = [results[kind, workers] for results in by_rank]
            assert interleaved([each for _, each in found]) == images
            assert gap(found[0][0], plain_loop(epochs)) < 1e-9
            assert all(torch.equal(each, found[0][0]) for each, _ in found)


def accumulate(window):
    loader = DataLoader(Stream(lambda epoch: records([25, 4, 13][epoch - 1]), Sample()), batch_size=2)
    trainer = trainer_for(loader, PipelineHandler(), accumulation_steps=window)
    trainer.run()
    return weights(trainer.network)


@needs_accumulation
def test_accumulation_on_ranks():
    expected = plain_loop(samples_for(chunks(range(count), 6) for count in (25, 4, 13)), window=2)
    assert all(gap(found, expected) < 1e-9 for found in run_ranks(3, accumulate, 2))


def train_with_ignites_controls():
    loader = DataLoader(Stream(lambda: records(5), Sample()), batch_size=2)
    trainer = trainer_for(loader, PipelineHandler(), epoch_length=3)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=4), lambda: trainer.interrupt())
    trainer.run()
    paused_at = trainer.state.iteration
    trainer.run()
    return weights(trainer.network), paused_at


def test_a_set_epoch_length_and_interrupt_on_ranks():
    expected = plain_loop(samples_for([(chunks(range(5), 4) * 5)[:9]]))
    for found, paused_at in run_ranks(2, train_with_ignites_controls):
        assert (gap(found, expected) < 1e-9, paused_at) == (True, 4)


def train_without_loss_event(kind):
    loader = DataLoader(Dataset(records(7), Sample()), batch_size=2)
    network = wrapped(model())
    optimizer = adam(network)

    def step(engine, batch):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(network(batch.pop("image")), batch["label"])
        loss.backward()
        optimizer.step()
        return {"loss": loss.item()}

    if kind == "iteration_update":
        trainer_for(loader, PipelineHandler(network=network), iteration_update=step).run()
    else:
        pair = {"prepare_batch": lambda batch, **_: (batch["image"], batch["label"])}
        engine = (
            Engine(step)
            if kind == "plain"
            else create_supervised_trainer(network, optimizer, torch.nn.MSELoss(), **pair)
        )
        for handler in (
            [PipelineHandler(network=network)] if kind == "plain" else [ShardHandler(), EpochHandler(network=network)]
        ):
            handler.attach(engine)
        engine.run(loader, max_epochs=3)
    return weights(network)


def each_kind_of_step():
    return [train_without_loss_event(kind) for kind in ("plain", "iteration_update", "two handlers")]


def test_any_step_function_is_exact_through_its_network():
    expected = plain_loop(samples_for([chunks(range(7), 6)] * 3))
    assert all(gap(found, expected) < 1e-9 for found in flat(run_ranks(3, each_kind_of_step)))


def shard_a_plain_engine():
    engine = create_supervised_evaluator(wrapped(model()))
    ShardHandler().attach(engine)
    engine.run([1, 2])


def test_a_plain_engine_must_say_whether_it_trains_whatever_its_step_refers_to():
    assert all("an EpochHandler network=" in each.message for each in run_ranks(2, shard_a_plain_engine, may_fail=True))


def train_gan(with_networks=True):
    generator, critic = wrapped(torch.nn.Sequential(model(), torch.nn.Identity())), wrapped(model())
    loader = DataLoader(Dataset(records(7), Sample()), batch_size=6 // world())
    trainer = GanTrainer(
        "cpu",
        2,
        loader,
        *(generator, adam(generator), lambda fakes: (fakes - 1).square().mean()),
        *(critic, adam(critic), lambda fakes, reals: critic(reals[0]).square().mean()),
        g_prepare_batch=lambda num_latents, **_: torch.ones(num_latents, 6, dtype=torch.float64),
        g_update_latents=False,
        decollate=False,
        train_handlers=[PipelineHandler(network=[generator, critic] if with_networks else None)],
    )
    trainer.run()
    return weights(critic)


def test_a_gan_trainer_is_exact_through_its_networks_and_refused_without():
    assert all(gap(found, train_gan()) < 1e-9 for found in run_ranks(3, train_gan))
    assert all("has no .network" in each.message for each in run_ranks(2, train_gan, False, may_fail=True))


def refused_starts():
    messages = []
    for handler in (PipelineHandler(), EpochHandler(network=torch.nn.SyncBatchNorm(3))):
        with pytest.raises(EpochwiseError) as raised:
            echo(handler).run([1, 2])
        messages.append(str(raised.value))
    return messages


def test_a_plain_engine_must_choose_and_cannot_weigh_sync_batch_norm():
    for choice, norm in run_ranks(2, refused_starts):
        assert "network=" in choice
        assert "uneven='free'" in choice
        assert "SyncBatchNorm" in norm


class CenterOverRanks(torch.nn.Module):
    """Couples the ranks in both passes, as SyncBatchNorm does on GPUs."""

    def forward(self, values):
        total, count = values.sum(0), torch.tensor(float(len(values)))
        if world() > 1:
            from torch.distributed.nn.functional import all_reduce

            total, count = all_reduce(total), all_reduce(count)
        return values - total / count


def train_coupled():
    network = model()
    network.insert(3, CenterOverRanks())
    loader = DataLoader(Dataset(records(7), Sample()), batch_size=4 // world())
    trainer = trainer_for(loader, PipelineHandler(reduction="mean"), network=network)
    losses = []
    trainer.add_event_handler(
        IterationEvents.LOSS_COMPLETED, lambda: losses.append(trainer.state.output["loss"].item())
    )
    trainer.run()
    return weights(network), losses


def test_weighing_the_loss_is_exact_across_a_collective_and_leaves_the_logged_loss_alone():
    (first, first_losses), (_, second_losses) = run_ranks(2, train_coupled)
    expected, losses = train_coupled()
    assert gap(first, expected) < 1e-9
    assert (2 * first_losses[1] + second_losses[1]) / 3 == pytest.approx(losses[1])


def train_policies(presharded):
    results = {}
    for uneven in ("exact", "drop", "pad", "free"):
        own = [{"id": 10 * rank() + index} for index in range([9, 0, 4][rank()])] if presharded else records(13)
        for kind, dataset in (("map", Dataset(own, Sample())), ("stream", Stream(lambda own=own: own, Sample()))):
            handler = PipelineHandler(uneven=uneven, presharded=presharded)
            loader = DataLoader(dataset, batch_size=2, num_workers=int(kind == "map"))
            engine = echo(handler) if uneven == "free" else trainer_for(loader, handler, epochs=2)
            seen, found = watch(engine), reports(engine)
            engine.run(loader, max_epochs=2) if uneven == "free" else engine.run()
            numbers = [found[1][name] for name in ("records", "steps", "fillers", "dropped")]
            trained = None if uneven == "free" else weights(engine.network)
            results[uneven, kind] = seen[1], numbers, trained
    return results


def check_policies(by_rank, expected):
    for (uneven, _), (_, numbers, trained) in by_rank[0].items():
        _, report, oracle = expected[uneven]
        assert numbers == report, uneven
        assert oracle is None or gap(trained, plain_loop(samples_for([oracle] * 2))) < 1e-9, uneven
    for case in by_rank[0]:
        assert sorted(flat(flat(each[case][0] for each in by_rank))) == expected[case[0]][0], case
        assert case[0] == "free" or all(torch.equal(each[case][2], by_rank[0][case][2]) for each in by_rank)


def test_uneven_policies_on_dealt_records():
    steps, everything = chunks(range(13), 6), list(range(13))
    expected = {
        "exact": (everything, [13, 3, 2, 0], steps),
        "drop": (everything[:12], [12, 2, 0, 1], steps[:2]),
        "pad": (everything, [13, 3, 2, 0], [*steps[:2], [12, 0, 1]]),
        "free": (everything, [13, 3, 0, 0], None),
    }
    check_policies(run_ranks(3, train_policies, False), expected)


def test_uneven_policies_on_ranks_of_9_0_and_4_records():
    everything = [*range(9), *range(20, 24)]
    expected = {
        "exact": (everything, [13, 5, 8, 0], [[0, 1, 20, 21], [2, 3, 22, 23], [4, 5], [6, 7], [8]]),
        "drop": ([], [0, 0, 0, 13], []),
        "pad": (everything, [13, 5, 8, 0], None),
        "free": (everything, [13, 5, 0, 0], None),
    }
    check_policies(run_ranks(3, train_policies, True), expected)


def drop_the_last():
    engine = echo(PipelineHandler(uneven="free"))
    seen, found = watch(engine), reports(engine)
    engine.run(DataLoader(Stream(lambda: range(17)), batch_size=3, num_workers=2, drop_last=True))
    return seen[0], found[0]["dropped"]


def test_drop_last_drops_only_the_short_global_step():
    results = run_ranks(2, drop_the_last)
    assert interleaved([seen for seen, _ in results]) == chunks(range(12), 6)
    assert [dropped for _, dropped in results] == [5, 5]


def train_with_poisoned_fillers(custom_step):
    def poison(engine):
        if engine.state.filler:
            engine.state.batch["image"] = engine.state.batch["image"] * math.nan

    def step(engine, batch):
        engine.optimizer.zero_grad()
        engine.loss_function(engine.network(batch["image"]), batch["label"]).backward()
        engine.optimizer.step()

    loader = DataLoader(Dataset(records(5), Sample()), batch_size=2)
    trainer = trainer_for(loader, PipelineHandler(), iteration_update=step if custom_step else None)
    trainer.add_event_handler(Events.ITERATION_STARTED, poison)
    trainer.run()
    return weights(trainer.network)


@pytest.mark.parametrize("custom_step", [False, True])
def test_a_filler_that_is_not_finite_does_not_reach_the_weights(custom_step):
    expected = plain_loop(samples_for([chunks(range(5), 4)] * 3))
    assert all(gap(found, expected) < 1e-9 for found in run_ranks(2, train_with_poisoned_fillers, custom_step))


class Autocast(torch.nn.Sequential):
    def forward(self, values):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return super().forward(values.float()).double()


def train_with_everything():
    network = DistributedDataParallel(Autocast(*model(norm=True).float()))
    validation = DataLoader(Dataset(records(2), Sample()))
    metric = {"mae": MeanAbsoluteError(output_transform=from_engine(["pred", "label"]))}
    evaluator = SupervisedEvaluator("cpu", validation, network, key_val_metric=metric, val_handlers=[PipelineHandler()])
    own = [{"id": index} for index in range([4, 6, 0][rank()])]
    trainer = trainer_for(DataLoader(Dataset(own, Sample()), batch_size=2), PipelineHandler(presharded=True))
    trainer.network, trainer.optimizer = network, adam(network)
    LrScheduleHandler(torch.optim.lr_scheduler.StepLR(trainer.optimizer, 2), print_lr=False, epoch_level=False).attach(
        trainer
    )
    ValidationHandler(2, evaluator, epoch_level=False, exec_at_start=True).attach(trainer)
    messages = []
    trainer.logger.addFilter(lambda record: record.levelno != logging.WARNING or messages.append(record.getMessage()))
    trainer.loss_function = DiceLoss(batch=True, sigmoid=True)
    trainer.loss_function.forward = torch.nn.functional.mse_loss
    trainer.run()
    return weights(network), trainer.optimizer.param_groups[0]["lr"], evaluator.state.metrics["mae"], messages


def test_batch_norm_autocast_a_scheduler_and_validation_in_mid_epoch_do_not_hang():
    first, *others = run_ranks(3, train_with_everything)
    assert all(torch.equal(each[0], first[0]) and each[1:3] == first[1:3] for each in others)
    assert first[1] == pytest.approx(0.05 * 0.1**4)
    assert [sum(word in text for text in first[3]) for word in ("batch=True", "BatchNorm takes")] == [1, 1]


def tagged_collate(samples):
    return {"crops": list_data_collate(samples)["image"].flatten(1).tolist(), "records": len(samples)}


def crop_batches(workers):
    crops = T.Compose([Sample(), T.RandSpatialCropSamplesd("image", [3], num_samples=3)])
    loader = DataLoader(
        Dataset(records(5), crops), batch_size=4 // world(), num_workers=workers, collate_fn=tagged_collate
    )
    return [chunks(batch["crops"], 3) for batch in batches_of(loader, PipelineHandler(seed=1, uneven="free"))]


def test_several_crops_per_record_and_a_custom_collate():
    assert interleaved(run_ranks(2, crop_batches, 2)) == crop_batches(0)


def train_in_pairs():
    groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    group, count = groups[rank() // 2], (5, 11)[rank() // 2]
    network = DistributedDataParallel(model(), process_group=group)
    metric = {"mae": MeanAbsoluteError(output_transform=from_engine(["pred", "label"]))}
    loader = DataLoader(Dataset(records(count), Sample()), batch_size=2)
    trainer = trainer_for(loader, PipelineHandler(group=group))
    trainer.network, trainer.optimizer = network, adam(network)
    trainer.run()
    evaluator = SupervisedEvaluator(
        "cpu", loader, network, key_val_metric=metric, val_handlers=[PipelineHandler(group=group)]
    )
    evaluator.run()
    dist.barrier()  # rank 0 serves the store, which the other pair may still need
    return weights(network), len(evaluator.state.metric_details["mae"])


def test_subgroups_each_share_a_stream_of_their_own():
    for (found, scored), count in zip(run_ranks(4, train_in_pairs), (5, 5, 11, 11)):
        assert gap(found, plain_loop(samples_for([chunks(range(count), 4)] * 3))) < 1e-9
        assert scored == count
