"""Budgets, full file systems, killed processes and damaged files."""

import contextlib
import ctypes
import os
import pickle
import random
import re
import resource
import signal
import stat
import subprocess
import sys
import time
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from ignite.engine import Engine
from monai import transforms as T
from monai.data import DataLoader, Dataset

import epochwise
from epochwise import PipelineHandler, SharedCache, SharedCacheDataset, Stream
from epochwise.cache.shared import handle_of
from epochwise.cache.store.budget import available_memory
from epochwise.formats import codec
from support.ranks import CONTEXT, run_alone
from support.toys import Log, logged
from support.volumes import loading, write_volumes

MB = 2**20


class Fill(T.Transform):
    def __init__(self, size):
        self.size = size

    def __call__(self, record):
        return torch.full((self.size or 1 + record * 7919 % 300_000,), record % 251, dtype=torch.uint8)


def folder_of(cache):
    return Path(handle_of(cache).data().folder)


def train_past_the_limit(cache):
    loader = DataLoader(Dataset(range(100), Fill(MB)), batch_size=2, num_workers=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine_handler = PipelineHandler(cache=cache)
        values = [int(batch[:, ::1000].float().mean(1).sum()) for batch in each_batch(loader, engine_handler)]
    assert values == [4 * step + 1 for step in range(50)] * 2
    return [str(each.message) for each in caught if "epochwise" in str(each.message)], cache.stats()


def each_batch(loader, handler):
    kept = []
    engine = Engine(lambda engine, batch: kept.append(batch.clone()))
    handler.attach(engine)
    engine.run(loader, max_epochs=2)
    return kept


def test_past_its_budget_the_cache_warns_once_and_training_goes_on():
    with SharedCache(10 * MB) as cache:
        said, stats = train_past_the_limit(cache)
    assert ["Raise SharedCache(max_bytes" in text for text in said] == [True]
    assert stats["entries"] == 9
    assert 9 * MB < stats["bytes"] <= 10 * MB


@pytest.mark.parametrize("kind", ["SharedCacheDataset", "Dataset", "Stream"])
def test_a_full_cache_in_memory_gives_figures_and_a_line_that_holds_all(kind, tmp_path, monkeypatch):
    def read(cache):
        if kind == "SharedCacheDataset":
            return list(SharedCacheDataset(range(8), Fill(10**6), cache))
        data = Dataset(range(8), Fill(10**6)) if kind == "Dataset" else Stream(lambda: iter(range(8)), Fill(10**6))
        return list(epochwise.prepare(DataLoader(data), cache=cache))

    monkeypatch.chdir(tmp_path)
    with SharedCache(3_500_000) as cache, pytest.warns(UserWarning, match="cache is full") as caught:
        read(cache)
    text = str(caught[0].message)
    if kind == "Stream":
        assert "3 records in 3.0 MB, and each one more takes about 1.0 MB" in text
    else:
        assert "3 of 8 records in 3.0 MB. All would take about 8.0 MB, which is 5.0 MB more" in text
    with eval(re.search(r"cache=(epochwise.SharedCache\(.*?\))", text)[1]) as advised:
        read(advised)
        assert advised.stats()["entries"] == 8


def on_a_small_file_system(where, megabytes, max_bytes):
    """Mounts in a namespace of this process's own, so the machine's /dev/shm is not touched."""
    if ctypes.CDLL(None).unshare(0x20000) != 0 or subprocess.call(["mount", "--make-rprivate", "/"]):
        return None
    subprocess.check_call(["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", where])
    return train_past_the_limit(SharedCache(max_bytes, None if where == "/dev/shm" else where))


@pytest.mark.parametrize(
    ("where", "megabytes", "max_bytes", "remedy"),
    [
        ("/dev/shm", 64, None, "--shm-size"),
        ("/dev/shm", 64, 1000 * MB, "--shm-size"),
        (None, 30, None, "disk is full"),
    ],
)
def test_a_full_file_system_is_one_warning(tmp_path, where, megabytes, max_bytes, remedy):
    result = run_alone(on_a_small_file_system, where or str(tmp_path), megabytes, max_bytes)
    if result is None:
        pytest.skip("needs the right to mount a file system")
    said, stats = result
    assert [remedy in text for text in said] == [True]
    assert stats["entries"] < megabytes / 2


def write_past_a_quota(folder):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * MB, 2 * MB))
    cache = SharedCache(directory=folder)
    with pytest.warns(UserWarning, match="writing failed"):
        assert SharedCacheDataset([3], Fill(3 * MB), cache)[0].sum() == 9 * MB
    return cache.stats(), sorted(path.name for path in folder_of(cache).iterdir())


def test_a_write_that_fails_leaves_nothing(tmp_path):
    stats, files = run_alone(write_past_a_quota, tmp_path)
    assert (stats["entries"], stats["bytes"], files) == (0, 0, ["locks", "pack"])


@pytest.mark.parametrize(
    ("line", "files"),
    [
        (
            "0::/job/step",
            {
                "job/memory.max": 900,
                "job/memory.current": 500,
                "job/memory.stat": "inactive_file 100",
                "job/step/memory.max": "max",
            },
        ),
        (
            "4:memory:/job",
            {
                "memory/memory.limit_in_bytes": 900,
                "memory/memory.usage_in_bytes": 500,
                "memory/memory.stat": "total_active_file 100",
            },
        ),
    ],
)
def test_free_memory_respects_the_cgroup(tmp_path, line, files):
    for name, text in (files | {"self/cgroup": line, "meminfo": "MemAvailable: 2 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert available_memory(tmp_path, tmp_path) == 500
    assert available_memory(tmp_path, tmp_path / "none") == 2048


def test_small_entries_are_packed(cache):
    dataset = SharedCacheDataset(range(3000), Fill(1024), cache)
    assert [int(dataset[index][-1]) for index in [*range(3000)] * 2] == [index % 251 for index in range(3000)] * 2
    assert cache.stats()["hits"] == 3000
    assert sum(path.stat().st_blocks * 512 for path in folder_of(cache).iterdir()) < 2 * 3000 * 1024


def hold_a_cache(pipe, then):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    cache = SharedCache()
    loader = DataLoader(
        SharedCacheDataset([1], Fill(MB), cache), num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    )
    list(loader if then != "kill" else loader.dataset[:1])
    pipe.send(folder_of(cache))
    pipe.recv()


@pytest.mark.parametrize("how", ["exit", "interrupt", "kill"])
def test_memory_is_freed_however_a_job_ends(how):
    ours, theirs = CONTEXT.Pipe()
    process = CONTEXT.Process(target=hold_a_cache, args=(theirs, how))
    process.start()
    assert ours.poll(20)
    folder = ours.recv()
    with SharedCache(1) as other:
        other.stats()
    assert len(list(folder.glob("*.entry"))) == 1, "a store in use is left alone"
    assert [stat.S_IMODE(each.stat().st_mode) & 0o077 for each in (folder, *folder.iterdir())] == [0] * 4
    ours.send(None) if how == "exit" else os.kill(process.pid, signal.SIGKILL if how == "kill" else signal.SIGINT)
    process.join(30)
    if how == "kill":
        with SharedCache(2) as next_one:
            next_one.stats()
    assert not folder.exists()


def die_while_writing(dataset):
    def kill_before_publishing(frame, event, function):
        if event == "c_return" and function.__name__ == "writelines":
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(kill_before_publishing)
    dataset[0]


def test_a_writer_that_is_killed_publishes_nothing_and_blocks_nobody(cache):
    dataset = SharedCacheDataset([3], Fill(3 * MB), cache)
    process = CONTEXT.Process(target=die_while_writing, args=(dataset,))
    process.start()
    process.join(60)
    assert (process.exitcode, cache.stats()["entries"]) == (-signal.SIGKILL, 0)
    assert len(list(folder_of(cache).glob("*.part"))) == 1
    assert dataset[0].sum() == 9 * MB
    assert cache.stats()["entries"] == 1
    assert 3 * MB < cache.stats()["bytes"] < 3.1 * MB


def read_and_check(dataset, seed, wrong, ready):
    draw = random.Random(seed)
    ready.send(None)
    for _ in range(100_000):
        index = draw.randrange(len(dataset))
        value = dataset[index]
        if not torch.equal(value, Fill(None)(index)):
            wrong.touch()
        value.zero_()
        if draw.random() < 0.002:
            dataset.cache.clear()


@pytest.mark.parametrize("on_disk", [False, True])
def test_every_value_is_right_under_random_kills(tmp_path, on_disk):
    draw, (ready, theirs) = random.Random(0), CONTEXT.Pipe()
    with SharedCache(directory=tmp_path / "cache" if on_disk else None) as cache:
        dataset = SharedCacheDataset(range(200), Fill(None), cache)
        readers = []
        for seed in range(12):
            readers.append(CONTEXT.Process(target=read_and_check, args=(dataset, seed, tmp_path / "wrong", theirs)))
            readers[-1].start()
            assert ready.poll(60)
            ready.recv()
            time.sleep(draw.random() / 10)
            while len(readers) > (2 if seed < 11 else 0):
                victim = readers.pop(draw.randrange(len(readers)))
                victim.kill()
                victim.join()
                assert victim.exitcode == -signal.SIGKILL
        assert not (tmp_path / "wrong").exists()
        assert all(torch.equal(dataset[index], Fill(None)(index)) for index in [*range(200)] * 2)
        assert cache.stats()["hits"] >= 200


def read_from_disk(folder, data, log, pixdim=1.5):
    steps = [Log(log), *loading()[:2], T.Spacingd("image", pixdim=[pixdim] * 3)]
    return [each["image"].sum().item() for each in SharedCacheDataset(data, steps, SharedCache(directory=folder))]


def test_a_disk_cache_lasts_and_follows_changed_transforms_and_files(tmp_path, log):
    data = write_volumes(tmp_path, 2)
    first = run_alone(read_from_disk, tmp_path / "cache", data, log)
    assert run_alone(read_from_disk, tmp_path / "cache", data, log) == first
    assert logged(log) == [0, 1]
    write_volumes(tmp_path, 1, (20, 20, 20))
    changed = read_from_disk(tmp_path / "cache", data, log)
    assert (changed[0] != first[0], changed[1], logged(log)) == (True, first[1], [0, 0, 1])
    read_from_disk(tmp_path / "cache", data, log, pixdim=2.0)
    assert logged(log) == [0, 0, 0, 1, 1]


def flip_last_byte(data):
    return data[:-1] + bytes([data[-1] ^ 1])


@pytest.mark.parametrize("size", [100, 200_000])
@pytest.mark.parametrize(
    "damage",
    [flip_last_byte, lambda data: data[:-9], lambda data: b"", lambda data: random.Random(0).randbytes(len(data))],
)
def test_a_damaged_entry_is_computed_again(tmp_path, log, size, damage):
    with SharedCache(directory=tmp_path / "cache") as cache:
        dataset = SharedCacheDataset([7], [Log(log), Fill(size)], cache)
        dataset[0]
        for path in folder_of(cache).iterdir():
            if path.name != "locks":
                path.write_bytes(damage(path.read_bytes()) if path.stat().st_size > 99 else b"")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert [dataset[0].tolist() for _ in range(2)] == [[7] * size] * 2
    assert logged(log) == [7, 7]


def test_an_entry_is_verified_once_not_on_each_read(tmp_path, monkeypatch):
    run_alone(read_large, tmp_path)
    checked, crc32 = [], zlib.crc32
    monkeypatch.setattr(zlib, "crc32", lambda data, *rest: checked.append(len(data)) or crc32(data, *rest))
    assert read_large(tmp_path) == [7] * 3
    assert sum(size > MB for size in checked) == 1


def read_large(folder):
    dataset = SharedCacheDataset([7], Fill(MB), SharedCache(directory=folder))
    return [int(dataset[0][0]) for _ in range(3)]


class Touch:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.filterwarnings("ignore:epochwise")
def test_reading_a_directory_runs_no_code_from_it(tmp_path):
    with SharedCache(directory=tmp_path / "cache") as cache:
        dataset = SharedCacheDataset([7], Fill(MB), cache)
        dataset[0]
        (entry,) = folder_of(cache).glob("*.entry")
        tree = pickle.dumps(Touch(tmp_path / "ran"))
        entry.unlink()
        entry.write_bytes(
            codec._HEADER.pack(codec._MAGIC, len(tree), codec._HEADER.size + len(tree), zlib.crc32(tree)) + tree
        )
        assert dataset[0].sum() == 7 * MB
    assert not (tmp_path / "ran").exists()


class Box:
    def __init__(self, value):
        self.value = np.array([value])


def test_a_users_type_is_cached_on_disk_once_it_is_listed(tmp_path):
    for types, hits in (((), 0), ([Box], 1)):
        expected = (
            contextlib.nullcontext() if types else pytest.warns(UserWarning, match="Box unless it is listed in types=")
        )
        with SharedCache(directory=tmp_path, types=types) as cache, expected:
            dataset = SharedCacheDataset([4], T.Lambda(Box), cache)
            assert [dataset[0].value.tolist() for _ in range(2)] == [[4], [4]]
            assert cache.stats()["hits"] == hits


def test_clear_removes_only_the_caches_own_files(tmp_path):
    with SharedCache(directory=tmp_path) as cache:
        theirs = [tmp_path / "scan.entry", folder_of(cache) / "notes.txt"]
        for path in theirs:
            path.write_text("mine")
        SharedCacheDataset([1, 50], Fill(None), cache).warm(0, progress=False)
        assert stat.S_IMODE(folder_of(cache).stat().st_mode) == 0o700
        assert cache.stats()["entries"] == 2
        cache.clear()
        assert (cache.stats()["entries"], cache.stats()["bytes"]) == (0, 0)
    assert [path.read_text() for path in theirs] == ["mine"] * 2


def test_bad_options_are_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="must be a folder"):
        SharedCache(directory=tmp_path / "file")
    with pytest.raises(TypeError, match="max_bytes must be a whole number or None, got '8GB'"):
        SharedCache("8GB")
