"""A few seeds of `make chaos`."""

import pytest

from support.chaos import trial


@pytest.mark.parametrize("seed", range(4))
def test_a_job_that_gets_a_random_signal_ends_as_an_undisturbed_one(seed):
    assert trial(seed) in ("SIGKILL", "SIGTERM", "SIGINT", "over before the signal")
