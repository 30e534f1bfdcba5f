"""`epochwise cache info`, `prune` and `clear`."""

import os
import random
import time

import pytest
import torch
from monai import transforms as T

from epochwise import SharedCache, SharedCacheDataset
from epochwise.__main__ import main
from support.launching import python
from support.ranks import CONTEXT, run_alone, wait_for


class Fill(T.Transform):
    def __call__(self, record):
        return torch.full((100_000 if record % 2 else 100,), record)


def read(folder, indices, days_ago=0):
    """The hits. The job believes that it runs some days ago."""
    now = time.time
    time.time = lambda: now() - days_ago * 86400
    with SharedCache(directory=folder) as cache:
        assert [int(SharedCacheDataset(range(8), Fill(), cache)[index][0]) for index in indices] == list(indices)
        for path in folder.rglob("*") if days_ago else ():
            os.utime(path, (time.time(),) * 2)
        return cache.stats()["hits"]


def test_prune_removes_what_has_not_been_used_and_only_the_caches_own_files(tmp_path, capsys):
    run_alone(read, tmp_path, range(8), 40)
    theirs = [tmp_path / "scan.entry", tmp_path / "epochwise-format-1/notes.txt"]
    for path in theirs:
        path.write_text("mine")
        os.utime(path, (0, 0))
    (tmp_path / "epochwise-format-1" / f"{'a' * 32}.part").touch()
    assert run_alone(read, tmp_path, range(3)) == 3
    for command in (["info"], ["prune", "--unused-days", "50"], ["prune", "--unused-days", "30"]):
        main(["cache", *command, str(tmp_path)])
    assert [line.split(" entries")[0].split()[-1] for line in capsys.readouterr().out.splitlines()] == list("80853")
    assert (run_alone(read, tmp_path, range(3)), run_alone(read, tmp_path, range(3, 8))) == (3, 0)
    assert not list(tmp_path.rglob("*.part"))
    main(["cache", "clear", str(tmp_path)])
    assert "holds 0 entries" in capsys.readouterr().out
    assert [path.read_text() for path in theirs] == ["mine"] * 2


@pytest.mark.slow
def test_it_runs_as_a_module(tmp_path):
    run_alone(read, tmp_path, range(8))
    assert "holds 0 entries" in python("-m", "epochwise", "cache", "clear", tmp_path)


def read_until_told(folder):
    dataset, draw = SharedCacheDataset(range(40), Fill(), SharedCache(directory=folder)), random.Random(0)
    for _ in range(10**6):
        index = draw.randrange(40)
        assert torch.equal(dataset[index], Fill()(index))
        if (folder / "stop").exists():
            return


def test_it_is_safe_beside_a_running_job(tmp_path):
    with SharedCache(directory=tmp_path) as cache:
        job = CONTEXT.Process(target=read_until_told, args=(tmp_path,))
        job.start()
        for turn in range(40):
            wait_for(lambda: cache.stats()["entries"] > 9 or not job.is_alive())
            main(["cache", *(["clear"] if turn % 2 else ["prune", "--unused-days", "0"]), str(tmp_path)])
        (tmp_path / "stop").touch()
        job.join(60)
    assert job.exitcode == 0


def test_bad_arguments_are_named_and_nothing_is_made(tmp_path, capsys):
    with pytest.raises(SystemExit, match="holds no cache"):
        main(["cache", "clear", str(tmp_path)])
    with pytest.raises(SystemExit):
        main(["cache", "prune", str(tmp_path), "--unused-days", "-1"])
    assert "number of days from 0 up" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
