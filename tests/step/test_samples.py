"""Gradients are weighed by the samples that reach the step."""

import logging

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine
from monai.data import DataLoader, Dataset, list_data_collate
from monai.handlers import LrScheduleHandler
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DistributedSampler, default_collate

from epochwise import EpochwiseError, PipelineHandler, prepare
from epochwise.utils.batches import samples_of, samples_of_ready_made
from support.ranks import run_ranks, world
from support.toys import (
    Sample,
    adam,
    chunks,
    flat,
    gap,
    model,
    outcome,
    plain_loop,
    records,
    samples_for,
    trainer_for,
    weights,
    wrapped,
)

BAD = (1, 3, 6, 8, 9, 10, 11)  # rank 1's whole batch, a part of one, and a whole last step


def crops(record):
    return [Sample()({"id": 10 * record["id"] + crop}) for crop in range(record["id"] % 4 + 1)]


class Indexed(Dataset):
    def __getitem__(self, indices):
        return default_collate([Sample()({"id": index}) for index in indices])


def loaders():
    size = 4 // world()
    good = [[each for each in step if each not in BAD] for step in chunks(range(8), 4)]
    cropped = [[10 * each + crop for each in step for crop in range(each % 4 + 1)] for step in chunks(range(10), 4)]

    def none_if_bad(record):
        return None if record["id"] in BAD else Sample()(record)

    def collate_or_none(items):
        return list_data_collate(items) if items else None

    def joined(items):
        return {key: torch.cat([item[key] for item in items]) for key in ("image", "label")}

    return {  # the loader, the ids of each step's samples, the records
        "drops None": (
            DataLoader(
                Dataset(records(12), none_if_bad),
                batch_size=size,
                collate_fn=lambda items: default_collate([each for each in items if each is not None]),
            ),
            good,
            5,
        ),
        "drops by a flag": (
            DataLoader(
                Dataset(records(12), Sample()),
                batch_size=size,
                num_workers=1,
                collate_fn=lambda items: collate_or_none([each for each in items if each["id"] not in BAD]),
            ),
            good,
            5,
        ),
        "a batch sampler as the sampler": (
            torch.utils.data.DataLoader(Indexed(range(10)), batch_size=None, sampler=BatchSampler(range(10), 3, False)),
            chunks(range(10), 3 * world()),
            10,
        ),
        "lists of crops": (DataLoader(Dataset(records(10), crops), batch_size=size), cropped, 10),
        "stacks of crops": (
            DataLoader(Dataset(records(10), lambda x: default_collate(crops(x))), batch_size=size, collate_fn=joined),
            cropped,
            10,
        ),
    }


def train_on_each():
    found = {}
    for name, (loader, steps, count) in loaders().items():
        trainer = trainer_for(loader, PipelineHandler())
        trainer.run()
        exact = gap(weights(trainer.network), plain_loop(samples_for([steps] * 3))) < 1e-9
        found[name] = exact, trainer.state.data_report["records"] - count, trainer.state.iteration - 3 * len(steps)
    return found


@pytest.mark.parametrize("count", [1, 2])
def test_the_weights_and_the_report_follow_what_collation_leaves(count):
    for found in run_ranks(count, train_on_each):
        assert found == dict.fromkeys(found, (True, 0, 0))


@pytest.mark.parametrize(
    ("items", "collate", "rows"),
    [
        ([torch.ones(5), torch.ones(3)], pad_sequence, [0, 1]),
        ([(torch.ones(3, 4), {"boxes": torch.ones(7, 4)})] * 2, lambda items: tuple(zip(*items)), [0, 1]),
        ([{"x": torch.ones(7)}, None, {"x": torch.ones(7)}], lambda items: [each for each in items if each], [0, 2]),
        ([(torch.ones(4), 1), None, (torch.ones(4), 0)], lambda items: default_collate(items[::2]), [0, 2]),
        ([torch.ones(4, 2)] * 2, lambda items: {"nodes": torch.cat(items), "y": torch.ones(2)}, [0, 1]),
        (
            [{"image": torch.ones(5), "boxes": torch.ones(count, 4)} for count in (1, 2, 0)],
            lambda items: [torch.cat([x["boxes"] for x in items]), torch.stack([x["image"] for x in items[:2]])],
            [0, 1],
        ),
        ([torch.ones(3, 4, size) for size in (4, 5)], lambda items: ([x * 2 for x in items], torch.ones(9, 4)), [0, 1]),
        ([torch.ones(3, 4, size) for size in (4, 5, 6)], lambda items: ([x * 2 for x in items[1:]],), [0, 1]),
        (
            [{"image": torch.ones(1, 5)}, None, {"image": torch.ones(1, 3)}],
            lambda items: {"boxes": torch.ones(7, 4), "padded": torch.ones(2, 1, 5)},
            [0, 2],
        ),
        ([torch.ones(3, 2)], lambda items: {"boxes": torch.ones(3), "crops": torch.cat(items)}, [0, 0, 0]),
        (
            [[torch.ones(1, 5, 5), torch.ones(count, 4)] for count in (1, 3)],
            lambda items: (torch.stack([x[0] for x in items]), torch.cat([x[1] for x in items])),
            [0, 1],
        ),
        (["a", "b"], lambda items: object(), [0, 1]),
        ([1, 2], lambda items: None, []),
    ],
)
def test_samples_are_counted_in_any_kind_of_batch(items, collate, rows):
    found = samples_of(items, collate(items))
    assert (list(found.rows), found.unclear) == (rows, False)


@pytest.mark.parametrize(
    ("batch", "count", "unclear"),
    [
        ({"image": torch.ones(3, 1, 4, 4), "boxes": torch.ones(7, 4)}, 3, False),
        ({"boxes": torch.ones(7, 4), "image": torch.ones(3, 1, 4, 4)}, 7, True),
        (([torch.ones(1, 4, 4)] * 3, [{"boxes": torch.ones(7, 4)}] * 3), 3, False),
        ({"inputs": {"image": torch.ones(3, 4)}}, 3, False),
        ("anything", 1, False),
    ],
)
def test_a_ready_made_batch_counts_by_its_first_array(batch, count, unclear):
    found = samples_of_ready_made(batch)
    assert (len(found.rows), found.unclear) == (count, unclear)


def with_boxes(index):
    return {"id": index, "boxes": [torch.ones(4)] * (index not in (2, 3))}


def needs_a_mask(boxes):
    if not boxes:
        raise ValueError("the mask must be non-empty")
    return boxes


@pytest.mark.parametrize("join", [torch.cat, default_collate, needs_a_mask])
@pytest.mark.parametrize(("start", "workers"), [(0, 0), (0, 2), (2, 0)])
def test_an_error_in_collate_fn_is_raised_whatever_its_text(join, start, workers):
    def collate(items):
        return join([box for item in items for box in item["boxes"]])

    loader = DataLoader(Dataset(range(start, 6), with_boxes), batch_size=2, num_workers=workers, collate_fn=collate)
    with pytest.raises(EpochwiseError, match=r"(?s)could not be collated.*return None when no item is left"):
        list(prepare(loader))


@pytest.mark.parametrize("start", [0, 2])
def test_a_batch_that_collate_fn_makes_none_of_gives_no_step(start):
    def collate(items):
        return [item for item in items if item["boxes"]] or None

    loader = prepare(DataLoader(Dataset(range(start, 6), with_boxes), batch_size=2, collate_fn=collate))
    assert [[item["id"] for item in batch] for batch in loader] == [[0, 1], [4, 5]][start // 2 :]


def read_presharded(count):
    loader = prepare(DataLoader(range(count), sampler=DistributedSampler(range(count))), presharded=True, uneven="free")
    return outcome(lambda: [list(loader) for _ in range(2)])[1]


def read_padded_and_not():
    return [["repeats 1 of the records" in text for text in read_presharded(count)] for count in (5, 6)]


def test_a_presharded_sampler_that_pads_is_said_once():
    assert run_ranks(2, read_padded_and_not) == [[[True], []], [[], []]]


def train_on_crops_and_boxes():
    def collate(items):
        return {"boxes": torch.ones(11, 4), "crops": torch.cat(items)}

    data = DataLoader([torch.ones(3, 2)] * 3, collate_fn=collate)
    return outcome(list, prepare(data, network=model()))[0]


def test_a_count_of_samples_that_is_unclear_is_an_error_in_an_uneven_step():
    assert "Let collate_fn return an array with one row" in run_ranks(2, train_on_crops_and_boxes)[0]


def train_replicas(by_hand):
    network = model()
    optimizer = adam(network)
    loader = prepare(DataLoader(Dataset(records(8), Sample())), network=network)
    for _ in range(2):
        for batch in loader:
            optimizer.zero_grad()
            network(batch["image"]).sum().backward()
            for parameter in network.parameters() if by_hand else ():
                dist.all_reduce(parameter.grad)
            optimizer.step()


def listen_to_replicas():
    return [outcome(train_replicas, by_hand) for by_hand in (False, True)]


def test_replicas_that_drift_apart_are_an_error():
    for apart, together in run_ranks(2, listen_to_replicas):
        assert "Wrap it in DistributedDataParallel" in apart[0]
        assert together == (None, [])


def train_on_a_schedule(drop_last=None, steps=None, reduction="mean"):
    dataset = Dataset(records(13), Sample())
    sampler = None if drop_last is None else DistributedSampler(dataset, drop_last=drop_last)
    loader = DataLoader(dataset, batch_size=3, sampler=sampler)
    trainer = trainer_for(loader, PipelineHandler(), loss_function=torch.nn.MSELoss(reduction=reduction))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(trainer.optimizer, 0.1, 3 * (steps or len(loader)))
    LrScheduleHandler(scheduler, print_lr=False, epoch_level=False).attach(trainer)
    logged = []
    trainer.logger = logging.Logger("listening")
    trainer.logger.addFilter(lambda entry: logged.append(entry.getMessage()) if "depend on" in entry.msg else False)
    trainer.run()
    return [trainer.state.data_report[name] for name in ("records", "steps", "dropped")], logged


def each_schedule():
    options = [{"drop_last": True}, {"drop_last": False}, {}, {"steps": 3, "reduction": "sum"}]
    return [outcome(train_on_a_schedule, **each) for each in options]


def test_a_samplers_drop_last_is_honoured_and_a_wrong_length_is_named():
    found, _ = run_ranks(2, each_schedule)
    assert [report for (report, _), _ in found] == [[12, 2, 1]] + [[13, 3, 0]] * 3
    assert [["len(loader) is 5" in text for text in said] for _, said in found] == [[], [], [True], []]
    assert flat(logged for (_, logged), _ in found) == []  # A loss that sums is weighed as such.


def train_with_class_weights():
    loss = torch.nn.CrossEntropyLoss(weight=torch.ones(1, dtype=torch.float64))
    trainer = trainer_for(DataLoader(Dataset(records(4), Sample())), PipelineHandler(), loss_function=loss, epochs=1)
    logged, trainer.logger = [], logging.Logger("listening")
    trainer.logger.addFilter(lambda entry: logged.append(entry.getMessage()) if "depend on" in entry.msg else False)
    trainer.run()
    return logged


def test_a_cross_entropy_with_weights_gets_the_notice():
    assert ["weight= or ignore_index=" in text for text in run_ranks(2, train_with_class_weights)[0]] == [True]


def thaw_in_the_step():
    bare = model()
    network, optimizer = wrapped(bare), adam(bare)

    def step(engine, batch):
        bare.requires_grad_(True)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(network(batch["image"]), batch["label"]).backward()
        optimizer.step()
        bare.requires_grad_(False)

    engine = Engine(step)
    PipelineHandler(network=network).attach(engine)
    engine.run(DataLoader(Dataset(records(7), Sample()), batch_size=2), max_epochs=2)
    return weights(bare)


def test_a_parameter_that_is_frozen_when_the_step_begins_is_weighed_too():
    expected = plain_loop(samples_for([chunks(range(7), 4)] * 2))
    assert all(gap(found, expected) < 1e-9 for found in run_ranks(2, thaw_in_the_step))


class TwoHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = model(), model()

    def forward(self, images):
        return self.used(images), self.unused(images)


def train_one_head():
    network = DistributedDataParallel(TwoHeads(), find_unused_parameters=True)
    optimizer = adam(network)
    for batch in prepare(DataLoader(Dataset(records(7), Sample()), batch_size=2), network=network):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(network(batch["image"])[0], batch["label"]).backward()
        optimizer.step()
    return weights(network.module.used)


def test_an_output_that_the_loss_ignores():
    assert all(
        gap(found, plain_loop(samples_for([chunks(range(7), 4)]))) < 1e-9 for found in run_ranks(2, train_one_head)
    )
