"""The cache never gives what a fresh load would not, and leaves nothing behind."""

import dataclasses
import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from monai import data as D
from monai import transforms as T

from epochwise import EpochwiseError, PipelineHandler, SharedCache, SharedCacheDataset
from epochwise.__main__ import main
from epochwise.cache.shared import handle_of
from epochwise.cache.store import connections
from epochwise.cache.store.budget import available_memory
from support.ranks import run_alone, wait_for
from support.toys import Log, batches_of, logged, outcome
from support.volumes import assert_same


@pytest.fixture(params=["memory", "disk"])
def anywhere(request, tmp_path):
    with SharedCache(directory=tmp_path / "cache" if request.param == "disk" else None) as cache:
        yield cache


def test_a_file_that_the_record_names_is_read_as_it_is_now(tmp_path, anywhere):
    path, found = tmp_path / "label.npy", []
    for values in ([1], None, [2, 2]):
        values and np.save(path, values)
        loader = D.DataLoader(D.Dataset([{"label": str(path)}], T.LoadImaged("label")))
        found.append(batches_of(loader, PipelineHandler(cache=anywhere))[0]["label"][0].tolist())
    assert (found, anywhere.stats()["hits"]) == ([[1], [1], [2, 2]], 1)


def test_in_memory_a_file_may_even_keep_its_size_and_time(tmp_path, cache):
    path = tmp_path / "label.npy"
    dataset = SharedCacheDataset([str(path)], T.LoadImage(), cache)
    for value in (1, 2):
        np.save(tmp_path / "new.npy", [value])
        os.utime(tmp_path / "new.npy", (0, 0))
        os.replace(tmp_path / "new.npy", path)
        assert dataset[0].tolist() == [value]


@dataclasses.dataclass
class Opening(T.Transform):
    folder: str

    def __call__(self, number):
        (Path(self.folder) / "scratch").write_text("written, and so no input")
        (Path(self.folder) / "scratch").read_text()
        try:
            return (Path(self.folder) / str(number)).read_text()
        except FileNotFoundError:
            return "none"


@pytest.mark.filterwarnings("error:epochwise")
def test_so_is_a_file_that_a_transform_opens_by_itself(tmp_path, anywhere):
    found = []
    for text in (None, "a", None, "bb"):
        text and (tmp_path / "1").write_text(text)
        before = anywhere.stats()["misses"]
        found.append(
            (
                list(SharedCacheDataset(range(2), Opening(str(tmp_path)), anywhere))[1],
                anywhere.stats()["misses"] - before,
            )
        )
    assert found == [("none", 2), ("a", 1), ("a", 0), ("bb", 1)]


def test_pruning_counts_no_list_of_files_as_an_entry(tmp_path):
    with SharedCache(directory=tmp_path / "cache") as cache:
        list(SharedCacheDataset(range(3), Opening(str(tmp_path)), cache))
        assert cache.stats()["entries"] == 3
        main(["cache", "prune", str(tmp_path / "cache"), "--unused-days", "1"])
        list(SharedCacheDataset(range(3), Opening(str(tmp_path)), cache))
        assert (cache.stats()["entries"], cache.stats()["hits"]) == (3, 3)


def scaled_by_the_environment(number):
    return number * int(os.getenv("SCALE"))


def read_scaled(folder, scale, numbers, version=None):
    os.environ["SCALE"] = str(scale)
    cache = SharedCache(directory=folder, version=version)
    values, said = outcome(list, SharedCacheDataset(numbers, T.Lambda(scaled_by_the_environment), cache))
    return values, ["differs from a fresh one" in text for text in said], cache.stats()["entries"]


def test_a_change_that_no_key_can_see_ends_caching_until_there_is_a_new_version(tmp_path):
    assert run_alone(read_scaled, tmp_path, 2, [0, 1]) == ([0, 2], [], 2)
    assert run_alone(read_scaled, tmp_path, 3, [1, 0]) == ([3, 0], [True], 2)
    # Record 0 is the same under any scale, so it would pass the check.
    assert run_alone(read_scaled, tmp_path, 3, [0, 1]) == ([0, 3], [True], 2)
    assert run_alone(read_scaled, tmp_path, 3, [0, 1], "2") == ([0, 3], [], 4)


def test_such_a_change_is_also_seen_within_a_process(monkeypatch, cache):
    for scale in (2, 2, 3):
        monkeypatch.setenv("SCALE", str(scale))
        assert outcome(list, SharedCacheDataset([1], T.Lambda(scaled_by_the_environment), cache))[0] == [scale]


def test_rounding_is_no_change(monkeypatch, cache):
    transform = T.Lambda(lambda x: torch.ones(3) + x * float(os.getenv("ERROR")))
    for error in ("0", "2e-7"):
        monkeypatch.setenv("ERROR", error)
        assert outcome(list, SharedCacheDataset([1], transform, cache))[1] == []


def test_a_generator_that_is_made_in_each_call_is_not_frozen(log, cache):
    dataset = SharedCacheDataset([1], [Log(log), T.Lambda(lambda x: x + np.random.default_rng().normal())], cache)
    values, said = outcome(lambda: [dataset[0] for _ in range(5)])
    assert (len(set(values)), ["Caching ends before Lambda" in text for text in said]) == (5, [True])
    assert logged(log) == [1, 1]  # The first result held the draw, so it was not stored.


def test_nor_is_a_rare_draw_of_a_transform_from_monais_apps(cache):
    from monai.apps.deepedit.transforms import DiscardAddGuidanced

    np.random.seed(0)
    rarely = DiscardAddGuidanced("image", probability=0.1, label_names=["organ"])
    dataset = SharedCacheDataset([{"image": np.ones((2, 1, 1, 1), np.float32)}], rarely, cache)
    sums, said = outcome(lambda: {int(dataset[0]["image"].sum()) for _ in range(50)})
    assert (sums, ["Caching ends before DiscardAddGuidanced" in text for text in said]) == ({1, 2}, [True])


def test_the_checks_cost_two_records_in_a_job(log, cache):
    def noted(number):
        with open(name, "a") as file:
            file.write(f"{number}\n")
        return number

    name = str(log)
    batches_of(
        D.DataLoader(D.Dataset(range(4), T.Lambda(noted)), num_workers=1), PipelineHandler(cache=cache), epochs=4
    )
    assert logged(log) == [0, 0, 0, 1, 2, 3]


def test_label_crops_follow_an_entry_that_was_computed_again(tmp_path, monkeypatch):
    def label(record):
        volume = torch.zeros(1, 40, 40, 40)
        for corner in map(int, os.getenv("LESIONS").split()):
            volume[0, corner : corner + 2, 5:7, 5:7] = 1
        return {"label": D.MetaTensor(volume)}

    def crops(**options):
        steps = [T.Lambda(label), T.RandCropByPosNegLabeld("label", "label", [4] * 3, neg=0, num_samples=8)]
        return batches_of(D.DataLoader(D.Dataset([0], steps)), PipelineHandler(seed=0, **options))

    with SharedCache(directory=tmp_path) as cache:
        for lesions in ("5", "5 30"):
            monkeypatch.setenv("LESIONS", lesions)
            main(["cache", "clear", str(tmp_path)])
            assert_same(crops(cache=cache), crops())


@dataclasses.dataclass
class Case:
    image: object


@pytest.mark.filterwarnings("ignore:epochwise")
@pytest.mark.parametrize("max_bytes", [None, 0])
@pytest.mark.parametrize("make", [np.array, torch.tensor])
@pytest.mark.parametrize("extra", [{}, {"file": (each for each in ())}, {"lock": threading.Lock()}])
def test_cached_transforms_never_write_into_the_records(max_bytes, make, extra):
    records = [{"image": make([[40.0, 60.0]]), **extra}]
    steps = [T.NormalizeIntensityd("image", [0], [10], channel_wise=True), T.SelectItemsd("image")]
    with SharedCache(max_bytes) as cache:
        dataset = SharedCacheDataset(records, steps, cache)
        assert [dataset[0]["image"].mean().item() for _ in range(3)] == [5] * 3
    assert records[0]["image"].tolist() == [[40, 60]]


def test_nor_into_a_record_of_a_class_of_the_users(cache):
    dataset = SharedCacheDataset([Case(torch.ones(1))], T.Lambda(lambda case: case.image.add_(1)), cache)
    assert [dataset[0].item() for _ in range(3)] == [2] * 3


@pytest.mark.parametrize(("most", "high", "left"), [("max", 800, 700), (500, 800, 400), (900, "max", 800)])
def test_the_budget_stays_under_memory_high(tmp_path, most, high, left):
    (tmp_path / "self").mkdir()
    files = {"self/cgroup": "0::/", "memory.max": most, "memory.high": high, "memory.current": 100}
    for name, text in files.items():
        (tmp_path / name).write_text(str(text))
    assert available_memory(tmp_path, tmp_path) == left


def end_a_job_by(number, memory):
    connections.MEMORY = str(memory)
    reading, writing = os.pipe()
    if not (job := os.fork()):
        SharedCacheDataset([1], T.Lambda(lambda x: torch.ones(10**5)))[0]
        os.write(writing, b"!")
        signal.pause()
    os.close(writing)
    os.read(reading, 1)
    held = len(list(memory.glob("*/*.entry")))
    os.kill(job, number)
    return held, os.waitstatus_to_exitcode(os.waitpid(job, 0)[1])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_frees_the_memory(tmp_path, number):
    assert run_alone(end_a_job_by, number, tmp_path) == (1, -number)
    wait_for(lambda: not list(tmp_path.iterdir()), seconds=20)


def open_a_planted_folder(memory, is_link):
    connections.MEMORY = str(memory)
    folder = Path(connections.job_folder(connections.job_token()[0], None))
    if is_link:
        folder.symlink_to(memory)
    else:
        folder.mkdir()
        os.chown(folder, 65534, 65534)
    with pytest.raises(EpochwiseError, match="belongs to another user"):
        handle_of(SharedCache()).join_job()
    return list(folder.glob("locks"))


@pytest.mark.parametrize(
    "is_link", [True, pytest.param(False, marks=pytest.mark.skipif(os.getuid() != 0, reason="needs root"))]
)
def test_a_folder_of_another_user_in_shared_memory_is_refused(tmp_path, is_link):
    assert run_alone(open_a_planted_folder, tmp_path, is_link) == []
