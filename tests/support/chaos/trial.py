"""One trial: a job, the same job with no shortcuts, and a stock loop must all agree."""

import math
import random
import tempfile
from pathlib import Path

import torch

from support.chaos.inference import run_inference_trial
from support.chaos.journal import History
from support.chaos.model import flattened
from support.chaos.replay import replay
from support.chaos.starts import run_to_end, run_until_signal
from support.toys import gap

_TOLERANCE = 1e-9
_MOST_DRAWS = 10


def run_trial(plan):
    """Raises an `AssertionError` whose text begins with the kind of fault. Returns the signal that stopped the job."""
    if plan.is_inference:
        return run_inference_trial(plan)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        checkpoints = folder / "reference-checkpoints"
        reference_outcomes, reference = run_to_end(plan, plan.reference, checkpoints, folder / "reference")
        _check_alone(plan, reference, reference_outcomes, checkpoints, "the run without shortcuts")

        checkpoints, stop, history = folder / "checkpoints", None, History()
        if plan.is_stopped:
            checkpoints, stop = _stop_once(plan, folder, len(reference.steps))
            history = stop.history
        outcomes, rest = run_to_end(plan, plan.layouts[-1], checkpoints, folder / "last")
        history = history.followed_by(rest)
        name = f"the job after {stop.signal.name}" if stop else "the job"
        _check_alone(plan, history, outcomes, checkpoints, name)

    if stop and plan.source == "shards":
        # Without lanes, the rest comes in another order after a resume. A signal may have cut the last step before it.
        _check_same_steps(stop.history, reference, range(1, max(stop.history.steps, default=0)), name)
    else:
        _check_same_steps(history, reference, sorted(history.steps.keys() | reference.steps.keys()), name)
        distance = gap(outcomes[0].weights, reference_outcomes[0].weights)
        assert distance < _TOLERANCE, f"other weights: {name} is {distance:.2g} from the run without shortcuts"
    if stop and stop.is_clean:
        assert not history.repeated, f"repeated steps: {name} ran {history.repeated} twice"
    if not stop and plan.layouts[0].cache == "on" and plan.source != "opaque":
        assert outcomes[0].report["cache_hits"], "an unused cache: the last epoch had no hit"
    return stop and stop.signal


def _stop_once(plan, folder, steps):
    """A signal that did not stop the job does not count. The job then starts from nothing, and another is drawn."""
    draw = random.Random(f"signal {plan.seed}")
    for count in range(_MOST_DRAWS):
        checkpoints = folder / f"checkpoints{count}"
        if stop := run_until_signal(plan, plan.layouts[0], checkpoints, folder / f"first{count}", draw, steps):
            return checkpoints, stop
    raise AssertionError(f"ignored signals: none of {_MOST_DRAWS} stopped the job")


def _check_alone(plan, history, outcomes, checkpoints, name):
    """All that can be said of one run without looking at another."""
    assert not history.faults, f"wrong voxels: in {name}, {'; '.join(history.faults)}"

    good = [number for number in range(plan.records) if number not in plan.bad]
    for epoch in range(1, plan.epochs + 1):
        ids = [sample.id for step in history.steps.values() if step.epoch == epoch for sample in step.samples]
        assert sorted(ids) == sorted(good * plan.crops), f"a wrong epoch: epoch {epoch} of {name} had {sorted(ids)}"

    expected = replay(plan, history.steps)
    for outcome in outcomes:
        distance = gap(outcome.weights, expected.weights)
        assert distance < _TOLERANCE, f"other weights: {name} is {distance:.2g} from the stock loop"

    scored, due = sorted(history.scores), sorted(expected.scores)
    assert scored == due, f"other scores: {name} validated after the steps {scored}, not {due}"
    for number, scores in history.scores.items():
        right = expected.scores[number]
        # MONAI's metric works in float32.
        same = all(math.isclose(score, right, rel_tol=1e-5) for score in scores)
        assert same, f"other scores: {name} had {scores} after step {number}, and the stock loop {right}"
    if plan.driver == "engine" and expected.scores:
        best = flattened(torch.load(checkpoints / "best.pt"))
        assert gap(best, expected.best) < _TOLERANCE, f"another best model: {name} kept another than the stock loop"


def _check_same_steps(history, reference, numbers, name):
    for number in numbers:
        found, expected = (each.steps[number].samples if number in each.steps else [] for each in (history, reference))
        kind = "other crops" if [each.id for each in found] == [each.id for each in expected] else "other steps"
        assert found == expected, f"{kind}: step {number} of {name} had {found}, and without shortcuts {expected}"
