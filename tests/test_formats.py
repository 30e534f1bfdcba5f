"""Checkpoints and cache entries of each released format keep opening. The fixtures are never written again."""

import shutil
from pathlib import Path

import pytest
import torch
from ranks import run_alone
from support import gap
from test_bundles import flat_config, run_bundle
from test_cache_values import Pair, odd_values
from test_resume import resume
from volumes import assert_same

from epochwise import PipelineHandler, SharedCache, Stream
from epochwise.cache.shared import handle_of

FIXTURES = Path(__file__).parent / "fixtures"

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


def test_a_cache_directory_of_format_1(tmp_path):
    shutil.unpack_archive(FIXTURES / "cache-1.tar.gz", tmp_path)
    with SharedCache(directory=tmp_path, types=[Pair]) as cache:
        assert_same(handle_of(cache).fetch(b"large".ljust(16), pytest.fail), odd_values())
        assert handle_of(cache).fetch(b"small".ljust(16), pytest.fail) == {"id": 1}
        assert cache.stats()["entries"] == 2
