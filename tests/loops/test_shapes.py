"""Each shape of loop ends as one stock process does, or is told what is wrong. None is silently wrong."""

import functools
from typing import NamedTuple

import pytest

from support import shapes
from support.ranks import run_ranks
from support.toys import gap, outcome

ALWAYS, ON_RANKS, WITH_BOTH = "always", "on several ranks", "with invariant on several ranks"


class Told(NamedTuple):
    """When a shape is not simply equal, and what its error or warning says then."""

    when: str
    kind: str
    text: str

    def applies(self, ranks, invariant):
        several = ranks > 1
        return {ALWAYS: True, ON_RANKS: several, WITH_BOTH: several and invariant}[self.when]


EQUAL = None
SHAPES = {
    shapes.plain: EQUAL,
    shapes.steps_in_turn: EQUAL,
    shapes.steps_one_ahead: EQUAL,
    shapes.steps_all_fetched_first: EQUAL,
    shapes.steps_from_a_thread: EQUAL,
    shapes.steps_fetched_across_epochs: EQUAL,
    shapes.steps_with_a_break_behind_a_prefetcher: EQUAL,
    shapes.steps_of_two_loaders: EQUAL,
    shapes.steps_out_of_order: Told(ALWAYS, "error", "step 3 was begun before step 1"),
    shapes.steps_run_twice: Told(ALWAYS, "error", "step 1 has been begun before"),
    shapes.batches_one_ahead: Told(ON_RANKS, "error", "loader.steps()"),
    shapes.batches_ahead_across_epochs: Told(ON_RANKS, "error", "loader.steps()"),
    shapes.batches_all_fetched_first: Told(ON_RANKS, "error", "loader.steps()"),
    shapes.batches_from_a_thread: Told(ON_RANKS, "error", "loader.steps()"),
    shapes.cycled_by_itertools: Told(ON_RANKS, "error", "itertools.cycle"),
    shapes.cycled_by_a_generator: EQUAL,
    shapes.iterator_restarted_by_hand: EQUAL,
    shapes.next_len_times: EQUAL,
    shapes.a_new_iterator_for_each_step: Told(WITH_BOTH, "error", "keep the iterator"),
    shapes.a_look_before_the_epochs: EQUAL,
    shapes.a_look_inside_the_loop: Told(ALWAYS, "error", "iter(loader) has ended its epoch"),
    shapes.the_first_batch_left_out: EQUAL,
    shapes.a_break_in_each_epoch: EQUAL,
    shapes.gradients_accumulated_past_the_loop: EQUAL,
    shapes.prepared_anew_in_each_epoch: EQUAL,
    shapes.two_loaders_in_turn: EQUAL,
    shapes.zipped_alike: EQUAL,
    shapes.zipped_unlike: Told(ON_RANKS, "error", "drop_last=True"),
    shapes.zipped_unlike_with_drop_last: EQUAL,
    shapes.zipped_behind_a_prefetcher: Told(ON_RANKS, "error", "loader.steps()"),
    shapes.zipped_with_a_cycle: Told(ON_RANKS, "error", "itertools.cycle"),
    shapes.zipped_with_an_evaluation_loader: Told(ON_RANKS, "warning", "its samples are not weighed"),
    shapes.a_copied_batch_of_another_loader_in_each_step: Told(ON_RANKS, "warning", "next(iter(loader))"),
    shapes.losses_summed_over_steps: Told(ON_RANKS, "error", "ended between the two"),
    shapes.a_backward_pass_after_the_step: Told(ON_RANKS, "error", "ended between the two"),
    shapes.steps_that_are_never_begun: Told(ALWAYS, "error", "dropped without being begun"),
    shapes.a_second_network_that_is_not_named: Told(ON_RANKS, "warning", "not in its network="),
    shapes.saliency_between_epochs: EQUAL,
    shapes.two_loaders_alternating: Told(ON_RANKS, "warning, and equal", "Two steps are open"),
    shapes.a_gan_that_toggles: EQUAL,
    shapes.mean_teacher: EQUAL,
    shapes.mean_teacher_in_training_mode: EQUAL,
    shapes.k_folds: EQUAL,
    shapes.validation_before_training: EQUAL,
    shapes.validation_in_mid_epoch: EQUAL,
    shapes.a_validation_iterator_that_stays_open: EQUAL,
    shapes.gather_inside_the_validation_loop: Told(ALWAYS, "error", "loader.gather() has ended its epoch"),
    shapes.copies_cycled_by_itertools: Told(ON_RANKS, "warning", "itertools.cycle"),
    shapes.copies_one_ahead: Told(ON_RANKS, "error", "outside any step"),
}
# In steps of 6, the last of 13 records leaves ranks with a filler, and the last 5 of 17 are split unevenly.
COUNTS = (13, 17)


def run(shape, count, options, norm):
    job = shapes.Job(count, options, norm=norm)
    with job.closing:
        shape(job)
    return job.result()


@functools.cache
def stock_result(shape, count, norm):
    return run(shape, count, None, norm)


def run_each(invariant):
    options = {"invariant": invariant}
    return {
        (each.__name__, count): outcome(run, each, count, options, invariant) for each in SHAPES for count in COUNTS
    }


def fault_of(shape, count, invariant, ranks, result, said):
    """None if the outcome is the one that the table states."""
    told = SHAPES[shape]
    kind = told.kind if told and told.applies(ranks, invariant) else "equal"
    if isinstance(result, str) or kind == "error":
        return None if kind == "error" and isinstance(result, str) and told.text in result else f"got {result}"
    if "equal" in kind and not (found := gap(result, stock_result(shape, count, invariant))) < 1e-9:
        return f"a gap of {found}"
    is_as_stated = bool(said) and all(told.text in text for text in said) if "warning" in kind else not said
    return None if is_as_stated else f"the warnings were {said}"


@pytest.mark.parametrize(
    ("ranks", "invariant"),
    [
        (1, True),
        (2, False),
        (3, True),
        pytest.param(1, False, marks=pytest.mark.slow),
        *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in [(2, True), (3, False)]),
    ],
)
def test_each_shape_has_its_stated_outcome(ranks, invariant):
    for rank, outcomes in enumerate(run_ranks(ranks, run_each, invariant, seconds=240)):
        faults = {
            (rank, name, count): fault_of(getattr(shapes, name), count, invariant, ranks, *found)
            for (name, count), found in outcomes.items()
        }
        assert {case: fault for case, fault in faults.items() if fault} == {}
