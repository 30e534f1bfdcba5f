"""Checkpoints and cache entries of each released format keep opening. The fixtures are never written again."""

import shutil
from pathlib import Path

import monai
import pytest
import torch
from monai import transforms as T
from monai.data import DataLoader, Dataset

from epochwise import PipelineHandler, SharedCache, SharedCacheDataset, Stream, prepare
from epochwise.cache.shared import handle_of
from support.bundles import flat_config, run_bundle
from support.ranks import rank, run_alone, run_ranks
from support.stored_jobs import JOBS, sharded
from support.toys import gap, resume
from support.values import Pair, odd_values
from support.volumes import assert_same

FIXTURES = Path(__file__).parents[1] / "fixtures"

STREAMS = {
    "stream": lambda: Stream(
        lambda: [{"path": f"scan{index}"} for index in range(9)], lambda record: record["path"], shuffle=4
    ),
    "shards": lambda: Stream.from_shards(["ab", "cdefg", "hi"], iter, shuffle=3),
    "lanes": lambda: Stream.from_shards(["ab", "cdefg", "hi"], iter, shuffle=3, lanes=2),
}
NESTED = {
    "scheduler": "$torch.optim.lr_scheduler.SequentialLR(@optimizer, @phases, [1])",
    "phases": [
        {"_target_": "torch.optim.lr_scheduler.ExponentialLR", "optimizer": "@optimizer", "gamma": each}
        for each in (0.9, 0.5)
    ],
}
same_monai = pytest.mark.skipif(monai.__version__ != "1.6.2", reason="a key holds MONAI's version")


@pytest.mark.parametrize(
    ("version", "name"), [(1, "stream"), (1, "shards"), (2, "stream"), (2, "lanes"), (3, "stream")]
)
def test_a_position(version, name):
    saved = torch.load(FIXTURES / f"position-{version}-{name}.pt", weights_only=True)
    rest, second = resume(saved["engine"], STREAMS[name](), PipelineHandler())
    assert saved["engine"]["epochwise"]["format"] == version
    assert sorted(saved["seen"] + rest) == sorted(second) == sorted(STREAMS[name]())
    assert second == saved["second epoch"]


def resume_free_ranks(saved):
    loader = prepare(DataLoader(STREAMS["shards"]()), uneven="free")
    loader.load_state_dict(saved["state"])
    return [batch[0] for batch in loader]


def test_the_position_of_one_free_rank():
    saved = torch.load(FIXTURES / "position-3-free.pt", weights_only=True)
    first, second = run_ranks(2, resume_free_ranks, saved)
    assert sorted(saved["seen"] + first + second) == list("abcdefghi")


def own_part():
    dataset = Dataset(list(range(rank(), 16, 2)), lambda number: number + torch.randint(99, ()).item() * 100)
    return DataLoader(dataset, batch_size=2, shuffle=True)


def resume_own_part(checkpoint):
    return resume(checkpoint, own_part(), PipelineHandler(presharded=True, uneven="drop"))


def test_ranks_with_data_of_their_own_keep_the_order_and_draws_of_format_1():
    saved = torch.load(FIXTURES / "position-1-presharded.pt", weights_only=True)
    assert run_ranks(2, resume_own_part, saved["engine"]) == saved["rest by rank"]


@pytest.mark.parametrize(
    ("name", "more"), [("bundle-1", {}), ("bundle-1-nested", NESTED), ("bundle-2", NESTED), ("bundle-3", NESTED)]
)
def test_a_resume_file(tmp_path, name, more):
    shutil.copy(FIXTURES / f"{name}.pt", tmp_path / "resume.pt")
    config = flat_config(tmp_path) | more
    resumed = run_alone(run_bundle, tmp_path, config, resume_dir=str(tmp_path))
    assert (tmp_path / "calls.log").exists()
    assert gap(resumed[0], run_alone(run_bundle, tmp_path, config)[0]) < 1e-9


# The steps that are left on each rank, where they are not 5.
STEPS_LEFT = {"inference-2": 1, "evaluation-2": 1, "engine-after-an-epochs-steps": 3, "engine-in-a-validation": 3}
FOLDERS = [(2, name) for name in ("engine-2", "engine-in-a-validation", "engine-in-a-steps-validation")]
FOLDERS += [(3, name) for name in JOBS] + [(4, name) for name in ("loop-2", "engine-2", "inference-2", "evaluation-2")]


def resumed_and_whole(job, folder):
    return job(folder, None), job(folder.with_name("whole"), None)[1]


@pytest.mark.parametrize(("version", "name"), FOLDERS)
def test_a_stopped_job_goes_on_from_its_folder(tmp_path, version, name):
    shutil.unpack_archive(FIXTURES / f"resume-{version}.tar.gz", tmp_path)
    assert torch.load(tmp_path / name / "resume.pt")["format"] == version
    job, ranks, _ = JOBS[name]
    for (steps, found), expected in run_ranks(ranks, resumed_and_whole, job, tmp_path / name):
        assert steps == STEPS_LEFT.get(name, 5)
        if version == 2:  # It did not save the values on the state, which are the last five.
            found, expected = found[:-5], expected[:-5]
        assert found == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("name", ["inference-2", "evaluation-2"])
def test_progress_by_case_goes_on_with_one_rank(tmp_path, name):
    shutil.unpack_archive(FIXTURES / "resume-4-cases.tar.gz", tmp_path)
    (steps, found), expected = resumed_and_whole(JOBS[name][0], tmp_path / name)
    assert (steps, found) == (2, pytest.approx(expected, abs=1e-9))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_folder_of_format_3_with_sharded_tensors(tmp_path, ranks):
    shutil.unpack_archive(FIXTURES / "resume-3-sharded.tar.gz", tmp_path)
    saved = torch.load(tmp_path / "sharded/resume.pt")
    assert (saved["format"], (tmp_path / "sharded" / saved["shards"]).is_dir()) == (3, True)
    _, expected = sharded(tmp_path / "whole", None)
    for steps, found in run_ranks(ranks, sharded, tmp_path / "sharded", None):
        assert (steps, found) == (5, pytest.approx(expected, abs=1e-9))


def test_a_cache_directory_of_format_1(tmp_path, monkeypatch):
    monkeypatch.setattr(Pair, "__module__", "test_cache_values")  # as it was when the entry was written
    shutil.unpack_archive(FIXTURES / "cache-1.tar.gz", tmp_path)
    with SharedCache(directory=tmp_path, types=[Pair]) as cache:
        found, expected = handle_of(cache).fetch(b"large".ljust(16), pytest.fail), odd_values()
        for values in (found, expected):  # MetaTensor's other attributes differ between MONAI's releases
            values["meta"] = values["meta"].as_tensor(), values["meta"].meta
        assert_same(found, expected)
        assert handle_of(cache).fetch(b"small".ljust(16), pytest.fail) == {"id": 1}
        assert cache.stats()["entries"] == 2


def labelled():
    image = torch.arange(32.0**3).reshape(1, 32, 32, 32) % 7 / 4
    steps = [T.Flipd(("image", "label"), 0), T.RandCropByPosNegLabeld(("image", "label"), "label", 8, num_samples=2)]
    return [{"image": image, "label": image.floor()}], T.Compose(steps).set_random_state(0)


@same_monai
@pytest.mark.parametrize("version", [1, 2])
def test_a_labels_entry_hits_whether_it_is_wide_or_narrow(tmp_path, version):
    shutil.unpack_archive(FIXTURES / f"cache-{version}-labels.tar.gz", tmp_path)
    with SharedCache(directory=tmp_path) as cache:
        assert_same(SharedCacheDataset(*labelled(), cache)[0], Dataset(*labelled())[0])
        assert (cache.stats()["hits"], cache.stats()["misses"]) == (1, 0)


def large_labelled():
    image = torch.arange(104.0**3).reshape(1, 104, 104, 104) % 7 / 4
    return [{"image": image, "label": image.floor()}], labelled()[1]


@same_monai
@pytest.mark.parametrize("version", [2, 3])
def test_a_large_entry_hits_with_one_checksum_or_with_one_for_each_block(tmp_path, version):
    shutil.unpack_archive(FIXTURES / f"cache-{version}-large.tar.gz", tmp_path)
    assert next(tmp_path.rglob("*.entry")).read_bytes()[7] == version
    with SharedCache(directory=tmp_path) as cache:
        assert_same(SharedCacheDataset(*large_labelled(), cache)[0], Dataset(*large_labelled())[0])
        assert (cache.stats()["hits"], cache.stats()["misses"]) == (1, 0)


@same_monai
def test_keys_do_not_change_so_that_stored_entries_are_found(tmp_path):
    with SharedCache(directory=tmp_path) as cache:
        SharedCacheDataset([{"image": torch.ones(1, 200, 200)}], monai.transforms.Flipd("image"), cache)[0]
    assert [path.stem for path in tmp_path.rglob("*.entry")] == ["2769ad103b9602cb48f73da6406f5036"]
