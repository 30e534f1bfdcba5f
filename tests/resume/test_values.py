"""Any value comes back from a checkpoint as it was, or is an error that names it, whatever torch's settings are."""

import collections
import datetime
import decimal
import enum
import pathlib
import random

import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from torch.serialization import LoadEndianness
from torch.utils.serialization import config

from epochwise import EpochwiseError, prepare
from support.values import DTYPES, Pair

SETTINGS = [
    {},
    {"save.compute_crc32": False},
    {"save.storage_alignment": 4096},
    {"save.use_pinned_memory_for_d2h": True},
    {"load.mmap": True},
    {"load.mmap": True, "load.mmap_flags": 1},
    {"load.endianness": LoadEndianness.BIG},
    {"load.calculate_storage_offsets": True, "save.storage_alignment": 128},
]


class Colour(enum.Enum):
    RED = 1
    MIXED = (1, "a")


class Text(str):
    pass


class Span(tuple):
    def __new__(cls, start, end):
        return super().__new__(cls, (start, end))


class Log(dict):
    def __init__(self):
        self.best = 1.0


KEYS = [0, -1, 2**70, 2**3000, 0.5, True, None, "", "a", "\udc80é", b"", b"\xff", (1, "a"), Colour.RED, Colour.MIXED]


def leaves():
    grid = torch.arange(1200.0).view(2, 3, 4, 5, 10)
    return [
        *(*KEYS, float("nan"), -0.0, 1 + 2j, bytearray(b"ab"), pathlib.Path("a/b"), {1, "a"}, frozenset({2})),
        *(torch.float16, torch.device("cpu"), torch.Size([2, 300]), collections.Counter("aab")),
        *(torch.arange(6).to(getattr(torch, name)) for name in DTYPES.split()),
        *(grid, grid[1, :, ::2], grid.to(memory_format=torch.channels_last_3d), torch.ones(1).expand(3, 2)),
        *(torch.tensor(1.5), torch.empty(0, 3), (grid[0, 0, 0] * 1j).conj(), torch.eye(3).to_sparse()),
        *(MetaTensor(grid[0]), grid.view(torch.int32), grid[0, 0].max(0)),
        *(np.float32(0.5), np.float64(0.1), np.int64(3), np.bool_(True), np.str_("a"), np.array(3), np.empty((2, 0))),
        *(grid.numpy().T, np.arange(500, dtype=">i2"), np.array(["a", "bc"]), np.array([{"a": 1}, None])),
        *(np.array([(1, 2.0)], dtype=[("a", "i4"), ("b", "f8")]), np.array(["2020-01-01"], dtype="datetime64[D]")),
    ]


def drawn(draw, pool, depth=3):
    if depth == 0 or draw.random() < 0.2:
        return draw.choice(pool)
    items = [drawn(draw, pool, depth - 1) for _ in range(draw.randrange(4))]
    entries = dict(zip(draw.sample(KEYS, len(items)), items))
    containers = [items, tuple(items), collections.deque(items, 5), Pair(items, None), entries]
    return draw.choice([*containers, collections.OrderedDict(entries), collections.defaultdict(list, entries)])


def shown(value):
    """All that tells two values apart, without any of epochwise's code."""
    if isinstance(value, torch.Tensor):
        dense = value.as_subclass(torch.Tensor).to_dense() if value.layout == torch.strided else value.to_dense()
        return type(value), value.dtype, value.layout, value.shape, dense.to(torch.complex128).tolist()
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tolist()
    if isinstance(value, dict):
        return type(value), getattr(value, "default_factory", None), shown(list(value.items()))
    if isinstance(value, list | tuple | collections.deque):
        return type(value), getattr(value, "maxlen", None), [shown(each) for each in value]
    return type(value), value if isinstance(value, set | frozenset) else repr(value)


def go_through(folder, held, late=None):
    with prepare(range(3)) as numbers:
        numbers.resume(folder, every=1, parts={"held": held})
        for number in numbers:
            held["number"] = number
            held.update(late if late and number == 1 else {})


@pytest.mark.parametrize("seed", range(len(SETTINGS)))
def test_values_come_back_as_they_were(tmp_path, seed):
    draw, pool, found = random.Random(seed), leaves(), {}
    held = dict(enumerate([*pool, *(drawn(draw, pool) for _ in range(20))]))
    with config.patch(SETTINGS[seed]), torch.serialization.safe_globals([dict]):
        before = config.get_config_copy()
        go_through(tmp_path, held)
        go_through(tmp_path, found)
        assert (config.get_config_copy(), dict in torch.serialization.get_safe_globals()) == (before, True)
    assert shown(found) == shown(held)
    go_through(tmp_path, found := {})
    assert shown(found) == shown(held)


def holds_itself():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    "make",
    [
        *(lambda: Text("a"), lambda: Span(1, 2), Log, lambda: decimal.Decimal(1), lambda: datetime.date(2020, 1, 1)),
        *(torch.Generator, lambda: np.ma.masked_array([1, 2], [0, 1]), object, holds_itself),
        lambda: np.zeros(1, np.dtype([("a", "i1"), ("b", "f8")], align=True)),
    ],
)
def test_any_other_value_is_an_error_that_names_it_and_replaces_no_checkpoint(tmp_path, make):
    place = "" if make is holds_itself else r".* at .*\['odd'\]\[0\]"
    with pytest.raises(EpochwiseError, match=f"the state of 'held' does not{place}.*parts={{'held': None}}"):
        go_through(tmp_path, {"good": 7}, {"odd": [make()]})
    go_through(tmp_path, found := {})
    assert found == {"good": 7, "number": 2}


def test_a_checkpoint_holds_a_view_without_the_rest_and_an_array_at_its_size(tmp_path):
    inner, image = [], torch.rand(10**6)
    go_through(tmp_path, {"voxels": [image[0], image[:2]], "array": np.random.rand(10**5)})
    assert (tmp_path / "resume.pt").stat().st_size < 8.5e5
    go_through(tmp_path, {"voxels": inner})
    assert shown(inner) == shown([image[0], image[:2]])
