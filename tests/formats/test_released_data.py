"""Positions, draws and cache keys of epochwise 0.3.0. `support/released_data.py` has the jobs that wrote them."""

import shutil
import sys
from pathlib import Path

import monai
import pytest
import torch
from monai.data import Dataset
from monai.utils import set_determinism

from epochwise import SharedCache, SharedCacheDataset, Stream
from support.ranks import rank, run_ranks
from support.released_data import DEALT, PRESHARDED, SPLIT_ALREADY, STOP, cached_job, loader, run
from support.toys import outcome
from support.volumes import assert_same

FIXTURES = Path(__file__).parents[1] / "fixtures"
SAVED = torch.load(FIXTURES / "sources-3.pt", weights_only=True)


@pytest.mark.parametrize("name", DEALT)
def test_a_position_goes_on_with_the_records_and_draws_that_it_had(name):
    saved = SAVED["dealt"][name]
    assert run(DEALT[name], saved["state"])[1] == saved["rest"]


@pytest.mark.parametrize("name", [name for name in DEALT if name != "set_epoch"])
def test_a_seed_gives_the_records_and_draws_that_it_gave(name):
    assert run(DEALT[name])[1] == SAVED["dealt"][name]["whole"]


def go_on_presharded(seeds_alike):
    found = {}
    for name, make in PRESHARDED.items():
        set_determinism(0 if seeds_alike else rank())
        found[name] = outcome(run, make, SAVED["presharded"][rank()][name]["state"], presharded=True)[0]
    return found


@pytest.mark.parametrize("seeds_alike", [True, False])
def test_presharded_ranks_go_on_with_the_seeds_that_they_had_however_the_script_is_seeded(seeds_alike):
    for found, saved in zip(run_ranks(2, go_on_presharded, seeds_alike), SAVED["presharded"]):
        for name, result in found.items():
            assert result[1] == saved[name]["rest"], name


def go_on_in_format_2():
    """It has the fields of format 3, but does not say which seeds shards had."""
    state = SAVED["presharded"][rank()]["own shards"]["state"]
    old = {name: value for name, value in state["epochwise"].items() if name != "seeds_by_names"} | {"format": 2}

    def in_order():
        return loader(Stream.from_shards([6 * rank()], lambda first: range(first, first + 6)))

    own = run(in_order, presharded=True)[0]["epochwise"]["current"]
    plain = run(in_order, state | {"epochwise": old | {"current": own}}, presharded=True)[1][0]
    return plain, outcome(run, PRESHARDED["own shards"], state | {"epochwise": old}, presharded=True)[0]


def test_presharded_shards_of_format_2_go_on_with_the_seeds_that_they_had():
    for own, (plain, shuffled) in enumerate(run_ranks(2, go_on_in_format_2)):
        assert plain == [6 * own + 4, 6 * own + 5]
        assert shuffled[1] == SAVED["presharded"][own]["own shards"]["rest"]


def go_on_with_own_lists(saved):
    return {name: run(make, saved[rank()][name]["state"], presharded=True)[1] for name, make in SPLIT_ALREADY.items()}


def test_opaque_data_that_is_whole_under_any_seeds_goes_on_with_those_that_it_had():
    saved = torch.load(FIXTURES / "sources-3-split.pt", weights_only=True)
    expected = [{name: each["rest"] for name, each in own.items()} for own in saved]
    assert run_ranks(2, go_on_with_own_lists, saved) == expected


def go_on_in_format_4(saved):
    set_determinism(rank())
    return {name: run(PRESHARDED[name], each["state"], presharded=True)[1] for name, each in saved[0].items()}


def test_a_position_of_format_4_says_which_seeds_and_numbers_the_ranks_had():
    saved = torch.load(FIXTURES / "sources-4.pt", weights_only=True)
    expected = [{name: each["whole"][STOP:] for name, each in own.items()} for own in saved]
    assert run_ranks(2, go_on_in_format_4, saved) == expected


@pytest.mark.skipif(
    monai.__version__ != "1.6.2" or sys.version_info[:2] != (3, 11), reason="a key holds versions and bytecode"
)
def test_the_entries_of_a_transform_of_the_users_own_still_hit(tmp_path):
    shutil.unpack_archive(FIXTURES / "cache-2-own.tar.gz", tmp_path)
    with SharedCache(directory=tmp_path) as cache:
        assert_same(list(SharedCacheDataset(*cached_job(), cache)), list(Dataset(*cached_job())))
        assert (cache.stats()["hits"], cache.stats()["misses"]) == (3, 0)
