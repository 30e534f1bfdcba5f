import gc
import logging
import multiprocessing
import signal

import pytest
import torch
from hypothesis import settings
from monai.data import set_track_meta

from epochwise import SharedCache

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
# Python 3.14's default pickles each dataset, which lambdas do not allow. Tests of that way ask for it by name.
multiprocessing.set_start_method("fork", force=True)
# A shell ignores Ctrl-C in what it starts in the background, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """The slow tests go first, so that no worker is left with one when the others are done."""
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_collection_finish():
    """Keeps the garbage collector off all that has been imported. Visiting it takes a forked worker half a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _same_start():
    torch.manual_seed(0)
    yield
    set_track_meta(True)
    with SharedCache() as default:
        default.clear()


@pytest.fixture(autouse=True)
def _no_observer_fails(caplog):
    """An observer's error is only logged, so a test would not notice it."""
    yield
    errors = [each for each in caplog.get_records("call") if each.levelno == logging.ERROR and each.module == "events"]
    assert not errors


@pytest.fixture
def cache():
    with SharedCache() as shared:
        yield shared


@pytest.fixture
def log(tmp_path):
    return tmp_path / "calls.log"
