"""A few seeds of `make chaos`."""

import pytest

from support.chaos.noise import busy_process
from support.chaos.plan import SOURCES, draw_plan
from support.chaos.trial import run_trial

SEEDS = (0, 6, 9, 14, 27, 30, 32)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_job_ends_as_a_stock_loop_and_as_a_run_without_shortcuts(seed):
    with busy_process():
        run_trial(draw_plan(seed))


def test_these_seeds_cover_each_source_both_drivers_and_a_signal():
    plans = [draw_plan(seed) for seed in SEEDS]
    assert {plan.source for plan in plans} == set(SOURCES)
    assert {plan.driver for plan in plans} == {"engine", "loop"}
    assert any(plan.is_stopped for plan in plans)
    cached = [plan for plan in plans if plan.source != "opaque" and plan.layouts[0].cache != "off"]
    assert any(plan.normalises for plan in cached)
    assert any(plan.helper for plan in cached)
