"""Presharded data draws alike or apart as the user's `worker_init_fn` has chosen."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from epochwise import prepare
from support.ranks import rank, run_ranks


class Positions(IterableDataset):
    def __iter__(self):
        return ((rank(), position) for position in np.random.permutation(1000)[:4])


def positions(init_seeds_apart, through_epochwise):
    torch.manual_seed(0 if init_seeds_apart else rank())
    loader = DataLoader(
        Positions(), None, num_workers=1, worker_init_fn=lambda worker: np.random.seed(7 + rank() * init_seeds_apart)
    )
    loader = prepare(loader, presharded=True, uneven="free") if through_epochwise else loader
    return [int(position) for _, position in loader]


@pytest.mark.filterwarnings("ignore:epochwise")
@pytest.mark.parametrize("apart", [True, False])
def test_ranks_draw_as_under_a_stock_loader(apart):
    for through_epochwise in (False, True):
        first, second = run_ranks(2, positions, apart, through_epochwise)
        assert len(first) == 4
        assert (first != second) == apart
