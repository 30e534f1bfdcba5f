"""The metadata of a batch is what MONAI's own collation gives."""

import numpy as np
import pytest
import torch
from monai.data import MetaTensor, list_data_collate

from epochwise.loading import stacking
from epochwise.loading.buffers import Buffers
from epochwise.utils.shortcuts import VARIABLE
from support.volumes import assert_same


def sample(number):
    header = {
        "scalar": np.array(number, np.int16),
        "matrix": np.arange(6.0).reshape(2, 3).T + number,
        "empty": np.empty(0, np.float32),
        "flag": np.array(number == 1),
        "mixed": np.array([number], np.float32 if number else np.float64),
        "name": f"scan {number}",
    }
    header |= {"only in the first": np.zeros(2)} if number == 0 else {}
    return {"image": MetaTensor(torch.full((1, 200, 200), float(number)), meta=header)}


@pytest.mark.parametrize("off", ["", "header_stacks"])
def test_headers_are_stacked_as_by_monai_and_the_samples_keep_theirs(off, monkeypatch):
    taken, take_arrays = [], stacking.take_arrays
    monkeypatch.setattr(stacking, "take_arrays", lambda volumes: taken.append(take_arrays(volumes)) or taken[-1])
    monkeypatch.setenv(VARIABLE, off)
    samples = [sample(number) for number in range(3)]
    batch, _ = stacking.collate_into(Buffers(), list_data_collate, samples)
    assert_same(batch, list_data_collate(samples))
    assert_same(samples, [sample(number) for number in range(3)])
    stacked = {field for header in taken for field, stack in header.items() if stack is not None}
    assert stacked == (set() if off else {"scalar", "matrix", "empty"})
