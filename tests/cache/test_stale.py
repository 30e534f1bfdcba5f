"""Between two jobs on one directory, what has changed is computed again, and what has not is a hit."""

import ctypes
import dataclasses
import errno
import fcntl
import importlib
import os
import site
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas
import psutil
import pytest
import torch
from monai import transforms as T
from monai.data import DataLoader, Dataset
from PIL import Image

from epochwise import PipelineHandler, SharedCache, SharedCacheDataset
from epochwise.cache.shared import handle_of
from epochwise.cache.store import connections
from support.ranks import run_alone
from support.toys import batches_of, outcome

USES = {
    "a dotted import": ("import pkg.helper", "pkg.helper.scale(value)"),
    "an import in the method": ("", "self.inner(value)"),
    "a module as an attribute": ("from pkg import helper", "self.module.scale(value)"),
    "getattr": ("from pkg import helper", "getattr(helper, 'scale')(value)"),
    "a plain import": ("from pkg import helper", "helper.scale(value)"),
}
STEP = """
from monai.transforms import Transform
{}

class Step(Transform):
    factor: int = 1

    def __call__(self, value: int) -> int:
        return {}
"""
INNER = """
    def inner(self, value):
        from pkg.helper import scale
        return scale(value)
"""


def read_in_a_job(folder, installed=False):
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(folder))
    if installed:
        site.USER_SITE = str(folder)
        importlib.import_module("epochwise.utils.code")._library_folders.cache_clear()
    module = importlib.import_module("pkg" if installed else "steps")
    step = module.Step()
    if "self.module" in Path(module.__file__).read_text():
        step.module = module.helper
    cache = SharedCache(directory=folder / "cache")
    return SharedCacheDataset([5], step, cache)[0], cache.stats()["hits"]


@pytest.mark.parametrize("name", USES)
def test_a_changed_helper_is_seen(tmp_path, name):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg/__init__.py").touch()
    (tmp_path / "pkg/helper.py").write_text("import deeper\ndef scale(value): return value * deeper.FACTOR")
    head, call = USES[name]
    (tmp_path / "steps.py").write_text(STEP.format(head, call) + INNER * ("inner" in call))
    found = []
    for factor in (2, 2, 3):
        (tmp_path / "deeper.py").write_text(f"FACTOR = {factor}")
        found.append(run_alone(read_in_a_job, tmp_path))
    assert found == [(10, 0), (10, 1), (15, 0)]


def test_an_upgrade_of_a_package_without_a_version_attribute_is_seen(tmp_path):
    (tmp_path / "pkg.dist-info").mkdir()
    (tmp_path / "pkg.dist-info/top_level.txt").write_text("pkg")
    found = []
    for version in (2, 2, 3):
        (tmp_path / "pkg.py").write_text(STEP.format("", f"value * {version}"))
        (tmp_path / "pkg.dist-info/METADATA").write_text(f"Metadata-Version: 2.1\nName: pkg\nVersion: {version}")
        found.append(run_alone(read_in_a_job, tmp_path, True))
    assert found == [(10, 0), (10, 1), (15, 0)]


@pytest.mark.parametrize(("name", "after_an_edit"), [("site-packages", (15, 1)), ("site-packages/project", (15, 0))])
def test_a_package_of_another_environment_counts_by_its_version(tmp_path, name, after_an_edit):
    """An edit to an installed file keeps the key, and only the check of the hit sees it."""
    folder = tmp_path / name
    (folder / "steps.dist-info").mkdir(parents=True)
    (folder / "steps.dist-info/top_level.txt").write_text("steps")
    found = []
    for factor, version in ((2, 1), (3, 1), (4, 2)):
        (folder / "steps.py").write_text(STEP.format("", f"value * {factor}"))
        (folder / "steps.dist-info/METADATA").write_text(f"Metadata-Version: 2.1\nName: steps\nVersion: {version}")
        found.append(run_alone(read_in_a_job, folder))
    assert found == [(10, 0), after_an_edit, (20, 0)]


@dataclasses.dataclass(slots=True)
class Slotted:
    path: Path


@dataclasses.dataclass
class Case:
    path: str


@pytest.mark.filterwarnings("error:epochwise")
@pytest.mark.parametrize(
    "make",
    [
        Slotted,
        lambda path: {"case": Case(str(path))},
        lambda path: {"study": str(path.parents[1])},
        lambda path: pandas.DataFrame({"path": [str(path)], "age": [3]}).iloc[0],
        lambda path: {"path": path, "thumbnail": Image.new("L", (4, 4))},
    ],
)
def test_a_changed_file_is_seen_wherever_the_record_names_it(tmp_path, make):
    path, found = tmp_path / "study/series/slice", []
    path.parent.mkdir(parents=True)
    name = str(path)
    for text in ("a", None, "bb"):
        text and path.write_text(text)
        with SharedCache(directory=tmp_path / "cache") as cache:
            value = SharedCacheDataset([make(path)], Reading(name), cache)[0]
            found.append((value, cache.stats()["hits"]))
    assert found == [("a", 0), ("a", 1), ("bb", 0)]


@dataclasses.dataclass
class Reading(T.Transform):
    path: str

    def __call__(self, record):
        return Path(self.path).read_text()


def filled(index):
    return torch.full((20_000,), float(index))


def read_from(folder, count=3):
    cache = SharedCache(directory=folder)
    dataset = SharedCacheDataset(range(count), T.Lambda(filled, track_meta=False), cache)
    values, said = outcome(lambda: [int(dataset[index][0]) for index in range(count)])
    assert values == list(range(count))
    return handle_of(cache).hits, said


def read_without_locks(folder):
    stock = fcntl.lockf

    def lockf(descriptor, *args):  # no file system here lacks them
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith(str(folder)):
            raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))
        return stock(descriptor, *args)

    fcntl.lockf, before = lockf, psutil.Process().num_fds()
    return read_from(folder, 50), psutil.Process().num_fds() - before


def test_a_file_system_without_locks_is_named_once_and_leaks_nothing(tmp_path):
    (_, said), descriptors = run_alone(read_without_locks, tmp_path)
    assert ["has no locks" in text for text in said] == [True]
    assert descriptors < 5


def read_from_a_read_only_mount(folder):
    commands = ["--make-rprivate /", f"--bind {folder} {folder}", f"-o remount,ro,bind {folder}"]
    if ctypes.CDLL(None).unshare(0x20000) or any(subprocess.call(["mount", *each.split()]) for each in commands):
        return None
    return read_from(folder, 5)


def test_a_filled_read_only_folder_serves_its_hits(tmp_path):
    run_alone(read_from, tmp_path)
    if (found := run_alone(read_from_a_read_only_mount, tmp_path)) is None:
        pytest.skip("needs the right to mount a file system")
    assert found == (3, [])


def read_with_a_mapped_owner(folder):
    folder.chmod(0o777)
    ctypes.CDLL(None).setfsuid(65534)  # new files get another owner than `getuid`, as under root_squash
    try:
        return [read_from(folder)[0] for _ in range(2)]
    finally:
        ctypes.CDLL(None).setfsuid(0)


@pytest.mark.skipif(os.getuid() != 0, reason="needs root")
def test_a_folder_whose_owner_is_mapped_is_used_and_another_users_is_not():
    with tempfile.TemporaryDirectory() as folder:
        assert run_alone(read_with_a_mapped_owner, Path(folder)) == [0, 3]
        with pytest.raises(ValueError, match="belongs to another user"):
            SharedCache(directory=folder)


def keep_many_reads():
    dataset = SharedCacheDataset([7], T.Lambda(filled, track_meta=False))
    kept = [dataset[0] for _ in range(min(int(Path("/proc/sys/vm/max_map_count").read_text()), 65530) // 4 + 500)]
    return int(kept[-1][0]), len(Path("/proc/self/maps").read_text().splitlines()), dataset.cache.stats()["misses"]


def test_reads_are_copied_well_before_the_limit_on_maps():
    value, maps, misses = run_alone(keep_many_reads)
    assert (value, misses) == (7, 1)
    assert maps < int(Path("/proc/sys/vm/max_map_count").read_text()) // 2


def train_without_shared_memory(folder):
    connections.MEMORY, tempfile.tempdir = str(folder / "none"), str(folder)
    loader = DataLoader(Dataset(range(4), T.Lambda(filled)), num_workers=2)
    _, said = outcome(batches_of, loader, PipelineHandler(cache=True), epochs=2)
    return said, list(folder.rglob("*.entry"))


def test_without_shared_memory_the_cache_says_that_it_is_off_and_writes_no_data(tmp_path):
    said, files = run_alone(train_without_shared_memory, tmp_path)
    assert (["is off" in text and "SharedCache(directory=...)" in text for text in said], files) == ([True], [])
