"""Where the launcher is the point: two machines, and an elastic job that loses a rank."""

import pytest
import torch

from support.elastic_job import train
from support.launching import TORCHRUN, finish, python, start
from support.ranks import free_port
from support.toys import gap, logged

pytestmark = pytest.mark.slow


@pytest.fixture
def undisturbed(tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone"))


def test_two_agents_are_two_machines_with_a_cache_each(tmp_path, undisturbed):
    job = (
        "--nnodes",
        2,
        "--master_addr",
        "127.0.0.1",
        "--master_port",
        free_port(),
        "tests/support/elastic_job.py",
        tmp_path,
        0,
    )
    for agent in [start(*TORCHRUN, "--node_rank", node, *job) for node in range(2)]:
        finish(agent)
    assert all(gap(torch.load(tmp_path / f"weights{rank}"), undisturbed) < 1e-9 for rank in range(2))
    first, second = (logged(tmp_path / f"node{node}.log") for node in range(2))
    assert (first, second) == (sorted(set(first)), sorted(set(second))), "once per machine"
    assert set(first) & set(second), "and not once per job"


def test_an_elastic_job_comes_back_from_a_killed_rank(tmp_path, undisturbed):
    rendezvous = ("--rdzv_backend", "c10d", "--rdzv_endpoint", f"127.0.0.1:{free_port()}", "--local_addr", "127.0.0.1")
    python(
        *TORCHRUN, *rendezvous, "--nproc_per_node", 2, "--max_restarts", 1, "tests/support/elastic_job.py", tmp_path, 7
    )
    assert (tmp_path / "resumed").read_text() in ("5", "6")
    assert all(gap(torch.load(tmp_path / f"weights{rank}"), undisturbed) < 1e-9 for rank in range(2))
