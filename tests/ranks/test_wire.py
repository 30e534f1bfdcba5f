"""What ranks send each other arrives equal, and can run nothing."""

import collections
import dataclasses
import os
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.utils import MetaKeys

from epochwise import EpochwiseError
from epochwise.formats.codec import Damaged
from epochwise.order.position import Position
from epochwise.order.steps import StopRequest
from epochwise.ranks import wire


class Pair(NamedTuple):
    first: object
    second: object


@dataclasses.dataclass(frozen=True, slots=True)
class Guarded:
    path: str

    def __post_init__(self):
        os.mkdir(self.path)


class Images:
    def __init__(self, sizes):
        self.sizes = sizes

    def __repr__(self):
        return f"Images({self.sizes})"


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def sent(value):
    return wire.unpack(wire.pack(value, {}), {})


@pytest.mark.parametrize(
    "value",
    [
        Position(seed=3, skipped=["a"]),
        Pair([1, {2: None}], Pair(b"3", {4.0})),
        collections.Counter("aab"),
        collections.OrderedDict(b=1, a=2),
        collections.defaultdict(None, a=[1]),
        collections.UserDict(a=1),
        SimpleNamespace(a=range(3)),
        {MetaKeys.AFFINE: StopRequest.END_RUN | StopRequest.SIGINT},
        torch.Size([1, 2]),
        Images([(2, 3)]),
    ],
)
def test_data_arrives_equal_and_of_its_class(value):
    assert repr(sent(value)) == repr(value)


def test_tensors_of_any_size_arrive_with_their_metadata():
    volume = MetaTensor(torch.rand(40, 40, 40), meta={"name": "a"})
    found = sent(Pair(volume, np.arange(3)))
    assert torch.equal(found.first, volume)
    assert (found.first.meta["name"], found.second.tolist()) == ("a", [0, 1, 2])


def test_no_constructor_runs(tmp_path):
    value = Guarded(str(tmp_path / "made"))
    os.rmdir(value.path)
    assert sent(value) == value
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("beside", [None, torch.ones(10**5)])
def test_a_pickle_is_neither_sent_nor_read(tmp_path, beside):
    value = [Planted(str(tmp_path / "made")), beside]
    with pytest.raises(EpochwiseError, match="a Planted is to be sent"):
        wire.pack(value, {})
    with pytest.raises(Damaged, match="mkdir"):
        wire.unpack(wire.pack(value, {}, any_class=True), {})
    with pytest.raises(EpochwiseError, match=r"got subprocess\.Popen"):
        wire._built(wire._Instance("subprocess", "Popen", None, ()))
    assert not os.listdir(tmp_path)
