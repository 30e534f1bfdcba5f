"""`make ray` runs this. It needs the `ray` extra."""

import re

import pytest

from support.launching import python


@pytest.mark.timeout(600)
def test_a_job_that_loses_a_worker_ends_with_the_weights_of_an_undisturbed_one():
    output = python("examples/ray_train.py", seconds=580)
    assert "A worker was lost: True" in output
    assert "5 cases" in output
    assert float(re.search(r"Largest difference in the weights: (\S+)", output)[1]) == 0
    hits = re.findall(r"epoch (\d): .*'records': 21.*'cache_hits': (\d+)", output)
    assert hits[:4] == [("1", "0"), ("2", "21"), ("3", "21"), ("4", "21")], "two workers share one cache"
