import pickle
import sys

import pytest
from torch.utils.data import DataLoader

from epochwise import EpochwiseError, LMDBRecords, PipelineHandler, Stream, ThreadLoader
from support.databases import N, write
from support.ranks import run_ranks
from support.toys import Log, batches_of, flat, logged, plain

IN_KEY_ORDER = sorted(range(N), key=str)


EXCLUDE = ["__len__", b"15_notes", "!first", "absent"]


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "db")


@pytest.mark.parametrize("subdir", [True, False])
def test_keys_come_in_key_order_from_a_list_or_from_a_function(tmp_path, subdir):
    path = write(tmp_path / "db", subdir=subdir)
    before = {each: each.stat().st_mtime_ns for each in tmp_path.rglob("*")}
    cases = [({}, IN_KEY_ORDER), ({"keys": [b"7", "3", "__len__"]}, [7, 3]), ({"keys": str}, list(range(N)))]
    for options, expected in [*cases, ({"keys": str, "length": 5}, list(range(5)))]:
        records = LMDBRecords(path, int, exclude=EXCLUDE, **options)
        assert list(records) == [records[index] for index in range(len(records))] == expected
        assert records[-1] == expected[-1]
    raw = LMDBRecords(path)
    assert list(raw) == [raw[index] for index in range(N + 3)]
    assert {each: each.stat().st_mtime_ns for each in tmp_path.rglob("*")} == before


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow), "forkserver", "threads"])
def test_it_is_safe_in_every_kind_of_worker_after_the_parent_has_read(path, context):
    first, second = (LMDBRecords(each, int, exclude=EXCLUDE) for each in (path, f"{path}/../db"))
    assert (first[0], second[1]) == (0, 1)
    both = first + second
    loader = (
        ThreadLoader(both, 4, num_workers=4)
        if context == "threads"
        else DataLoader(both, 4, num_workers=1, multiprocessing_context=context)
    )
    assert flat(map(plain, loader)) == IN_KEY_ORDER * 2
    assert pickle.loads(pickle.dumps(first))[2] == second[2] == 10


def read_as_a_stream(path, log):
    stream = Stream(LMDBRecords(path, Log(log), exclude=EXCLUDE), int, shuffle=8)
    return flat(map(plain, batches_of(DataLoader(stream, batch_size=3, num_workers=2), PipelineHandler(uneven="free"))))


def test_a_reader_fetches_only_the_values_that_it_is_dealt(path, log):
    assert sorted(flat(run_ranks(2, read_as_a_stream, path, log))) == list(range(N))
    assert sorted(set(logged(log))) == list(range(N))
    assert len(logged(log)) == N + 2 * 2 * 4  # Before the epoch, each rank loads 4 records twice, to compare them.


def test_errors_name_path_and_key(path, tmp_path, monkeypatch):
    (tmp_path / "text").write_text("hello" * 2000)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        LMDBRecords(tmp_path / "nowhere")
    for other in (tmp_path / "text", tmp_path):
        with pytest.raises(EpochwiseError, match=f"{other}' cannot be opened as an LMDB database"):
            LMDBRecords(other)
    with pytest.raises(KeyError, match=f"{path}' has no key b'99'"):
        LMDBRecords(path, keys=["99"])[0]
    with pytest.raises(IndexError, match="has 46 records, got index 46"):
        LMDBRecords(path)[46]
    for read in (list, lambda records: [records[index] for index in range(len(records))]):
        with pytest.raises(
            EpochwiseError, match=f"key b'15_notes' of the LMDB database '{path}'. ValueError"
        ) as raised:
            read(LMDBRecords(path, int, exclude="!first"))
        assert isinstance(raised.value.__cause__, ValueError)
    monkeypatch.setitem(sys.modules, "lmdb", None)
    with pytest.raises(ImportError, match=r"epochwise\[lmdb\]"):
        LMDBRecords(path)
