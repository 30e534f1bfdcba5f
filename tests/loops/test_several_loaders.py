"""Each loader has an order and draws of its own, and none depends on which others happen to exist."""

import gc

import torch
from monai.data import DataLoader, Dataset

from epochwise import PipelineHandler, Stream, prepare
from support.ranks import rank, run_ranks
from support.toys import Sample, batches_of, flat, model, outcome, plain, records, wrapped


def noisy():
    dataset = Dataset(range(20), lambda number: torch.tensor([number, torch.rand(())]))
    return DataLoader(dataset, batch_size=20, shuffle=True)


def epoch_of(loader):
    return flat(map(plain, loader))


def zipped():
    torch.manual_seed(5)
    return [(plain(one), plain(other)) for one, other in zip(prepare(noisy()), prepare(noisy()))]


def test_zipped_loaders_are_independent_and_repeat_after_seeding_again():
    ((one, other),) = zipped()
    assert sum(mine[0] == theirs[0] for mine, theirs in zip(one, other)) < 6
    assert not {noise for _, noise in one} & {noise for _, noise in other}
    assert zipped() == [(one, other)]


def test_a_loader_that_is_prepared_anew_gets_a_new_order_and_leaves_the_generator_alone():
    before = torch.get_rng_state()
    orders = [repr(epoch_of(prepare(noisy()))) for _ in range(3)]
    assert len(set(orders)) == 3
    assert torch.equal(torch.get_rng_state(), before)


def test_the_only_training_loader_has_torchs_seed_whatever_else_exists_or_validates():
    expected = epoch_of(batches_of(noisy(), PipelineHandler(seed=7)))
    torch.manual_seed(7)
    _unused, validation = prepare(noisy()), prepare(noisy(), uneven="free")
    epoch_of(validation)
    with torch.no_grad():  # The mode of autograd says nothing about a loader.
        assert epoch_of(prepare(noisy())) == expected


def evaluate(network, count, named=False, **options):
    options |= {"network": network} if named else {}
    loader = prepare(DataLoader(Dataset(records(count), Sample())), uneven="free", **options)
    with torch.no_grad():
        return loader.gather([network.eval()(batch["image"]).item() for batch in loader])


def evaluate_at_each_time():
    network = wrapped(model(norm=True))
    found = {"with no training loader": evaluate(network, 1, named=True)}
    found["alone"] = evaluate(network, 1, local=True) if rank() == 0 else found["with no training loader"]
    training = prepare(DataLoader(Dataset(records(8), Sample()), batch_size=2), network=network)
    found["before it has run"] = evaluate(network, 1)
    for batch in training:
        network.train()(batch["image"]).sum().backward()
    first_ranks = [network.module.eval()(Sample()(each)["image"][None]).item() for each in records(3)]
    del training
    gc.collect()
    return found, evaluate(network, 3), first_ranks


def test_ddp_never_waits_for_a_rank_without_a_case():
    untrained = [model(norm=True).eval()(Sample()({"id": 0})["image"][None]).item()]
    results = run_ranks(2, evaluate_at_each_time, seconds=30)
    for found, trained, _ in results:
        assert found == dict.fromkeys(found, untrained)
        assert trained == results[0][2]


def gather_lanes():
    stream = Stream.from_shards([range(1), range(1, 9), range(9, 11), range(11, 16), range(16, 19)], iter, lanes=2)
    loader = prepare(DataLoader(stream), uneven="free", seed=0)
    return [loader.gather(epoch_of(loader)) for _ in range(3)]


def test_free_ranks_learn_the_sizes_of_shards_as_one_process_does():
    assert run_ranks(2, gather_lanes) == [gather_lanes()] * 2


def prepare_after_accelerate():
    loader = DataLoader(range(rank(), 8, 2))
    loader._is_accelerate_prepared = True  # This is the mark that `accelerator.prepare` leaves.
    return outcome(list, prepare(loader, network=model()))[0]


def test_a_loader_that_accelerate_has_split_is_refused_by_name():
    assert all("out of accelerator.prepare" in each for each in run_ranks(2, prepare_after_accelerate))
