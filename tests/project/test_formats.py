"""Checkpoints and cache entries of each released format keep opening. The fixtures are never written again."""

import shutil
from pathlib import Path

import monai
import pytest
import torch

from epochwise import PipelineHandler, SharedCache, SharedCacheDataset, Stream
from epochwise.cache.shared import handle_of
from support.bundles import flat_config, run_bundle
from support.ranks import run_alone
from support.toys import gap, resume
from support.values import Pair, odd_values
from support.volumes import assert_same

FIXTURES = Path(__file__).parents[1] / "fixtures"

STREAMS = {
    "stream": lambda: Stream(
        lambda: [{"path": f"scan{index}"} for index in range(9)], lambda record: record["path"], shuffle=4
    ),
    "shards": lambda: Stream.from_shards(["ab", "cdefg", "hi"], iter, shuffle=3),
}


@pytest.mark.parametrize("name", STREAMS)
def test_a_position_of_format_1(name):
    saved = torch.load(FIXTURES / f"position-1-{name}.pt", weights_only=True)
    rest, second = resume(saved["engine"], STREAMS[name](), PipelineHandler())
    assert saved["engine"]["epochwise"]["format"] == 1
    assert sorted(saved["seen"] + rest) == sorted(second) == sorted(STREAMS[name]())
    assert second == saved["second epoch"]


def test_a_bundle_checkpoint_of_format_1(tmp_path):
    shutil.copy(FIXTURES / "bundle-1.pt", tmp_path / "resume.pt")
    config = flat_config(tmp_path)
    resumed = run_alone(run_bundle, tmp_path, config, resume_dir=str(tmp_path))
    assert (tmp_path / "calls.log").exists()
    assert gap(resumed[0], run_alone(run_bundle, tmp_path, config)[0]) < 1e-9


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


@pytest.mark.skipif(monai.__version__ != "1.6.2", reason="a key holds MONAI's version")
def test_keys_do_not_change_so_that_stored_entries_are_found(tmp_path):
    with SharedCache(directory=tmp_path) as cache:
        SharedCacheDataset([{"image": torch.ones(1, 200, 200)}], monai.transforms.Flipd("image"), cache)[0]
    assert [path.stem for path in tmp_path.rglob("*.entry")] == ["2769ad103b9602cb48f73da6406f5036"]
