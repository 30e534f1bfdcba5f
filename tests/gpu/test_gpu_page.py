"""The script of the manual's page on GPUs."""

import contextlib
import io
import os
import re
from pathlib import Path

import pytest

from support.gpus import NCCL, needs_two_gpus
from support.ranks import run_ranks

PAGE = (Path(__file__).parents[2] / "docs/gpus.md").read_text()


def first_block(language):
    return re.search(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)[1]


def run_the_script(folder):
    os.chdir(folder)
    os.environ.update(LOCAL_RANK=os.environ["RANK"], NCCL_SOCKET_IFNAME="lo")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(first_block("python").replace('"nccl"', repr(NCCL)), {"__name__": "__main__"})
    return output.getvalue()


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=needs_two_gpus)])
def test_it_prints_what_the_page_says(tmp_path, ranks):
    assert run_ranks(ranks, run_the_script, tmp_path, group=False, seconds=120)[0] == first_block("text")
