"""Puts a difference into words: where it is, how large, what has likely caused it, and what to do."""

import math
import re
from typing import NamedTuple

import numpy as np

from epochwise.order.seeds import derive
from epochwise.watch.verify.compare import Comparison, Difference
from epochwise.watch.verify.entries import PLATEAU, Measured, OverTheBatch, Stage, Traced

_SEED = "Call monai.utils.set_determinism(0) or torch.manual_seed(0) at the top of the script."
_INVARIANT = "Pass invariant=True to prepare or PipelineHandler, with every network as network=."
_GLOBAL_LOSS = "Wrap the loss in epochwise.GlobalLoss. In a MONAI trainer, pass invariant=True."
_PARTS = "Add it to parts= of resume or ResumeHandler."
_PLACES = {
    Stage.STATE: "the variable {}",
    Stage.BATCH: "{}",
    Stage.WEIGHTS: "the parameter {}",
    Stage.BUFFERS: "the buffer {}",
    Stage.OUTPUT: "the output of {}",
    Stage.GRADIENT: "the gradient of {}",
    Stage.SETTING: "{}",
    Stage.SCORE: "the {}",
}


class Explanation(NamedTuple):
    where: str
    size: str
    cause: str
    remedy: str


def explain(check: str, comparison: Comparison, difference: Difference) -> Explanation:
    moment, first, other = difference.moment, difference.first, difference.other
    if first is None or other is None:
        return _of_the_course(comparison, difference)
    where = f"{moment}, {_PLACES[first.stage].format(first.name)}"
    if len(first.samples) == 1:
        where += f", for {comparison.first.records(moment)[first.samples[0]]}"
    size = f"{100 * difference.size:.3g}% of its size"
    if first.shape != other.shape:
        size = f"the shape {other.shape} in place of {first.shape}"
    elif first.sketch.size == 1:
        size = f"{other.sketch.item():.6g} in place of {first.sketch.item():.6g}"
    if first.stage is Stage.BATCH:
        return Explanation(where, size, *_of_the_data(check, comparison, first))
    causes = {"repeat": _of_a_repeat, "ranks": _of_ranks, "resume": _of_a_resume}
    return Explanation(where, size, *causes[check](comparison, other))


def _of_the_course(comparison: Comparison, difference: Difference) -> Explanation:
    moment = difference.moment
    if difference.stage is Stage.RECORDS:
        counts = [len(each.records(moment)) for each in (comparison.other, comparison.first)]
        return Explanation(
            f"{moment}, the records",
            "{} samples in place of {}".format(*counts),
            "The data or the number of a record's crops differs, or uneven='drop' or 'pad' changes a short step.",
            "Give every run and every rank the same dataset, and leave uneven= at its default.",
        )
    lacking = "it did not run" if difference.stage is Stage.STEPS else "an optimizer stepped in one of the runs only"
    return Explanation(
        str(moment),
        lacking,
        "The script takes another course, as by counting steps in a variable, by len(loader) or by the clock.",
        "Base such decisions on the epoch and the step alone, and add your own counters to parts=.",
    )


def _of_the_data(check: str, comparison: Comparison, value: Measured) -> tuple[str, str]:
    runs = comparison.first, comparison.other
    step, other = (each.steps[value.moment][0] for each in runs)
    if step.seed != other.seed and check == "resume":
        return (
            f"The checkpoint lacks the position of {value.moment.loader}, so its random transforms start anew.",
            _PARTS,
        )
    if step.seed != other.seed:
        return "The job's seed differs, and with it the order and the random transforms.", f"{_SEED} Or pass seed=."
    # A path may lead to the run's own folder, so only the file's name counts.
    names = [[re.sub(r"/[^'\"]*/", "", each.records(value.moment)[x]) for x in value.samples] for each in runs]
    if names[0] != names[1]:
        return (
            f"The dataset has other records, or another order: this one was {names[1][0]}.",
            "Sort listings and sets, and seed your own shuffles and splits.",
        )
    seeds = {derive(step.seed, *place) for place, _ in value.samples}
    mine, theirs = ([x for x in each.all(Traced) if x.seed in seeds] for each in runs)
    calls = {each[:3] for each in theirs}
    odd = next((each for each in mine if each[:3] in calls and each not in theirs), None)
    if odd is None and step.own_collate and check == "ranks":
        return (
            f"What the collate_fn {step.own_collate} makes of a sample depends on who shares its batch.",
            "Treat each sample on its own. To pad, give all samples one size in a transform, such as SpatialPadd.",
        )
    culprit = "The dataset" if odd or not step.own_collate else f"The collate_fn {step.own_collate}"
    culprit = f"The transform {odd.transform}" if odd and odd.transform else culprit
    if check == "repeat":
        return (
            f"{culprit} draws from a generator that has no seed, such as a new np.random.default_rng().",
            "Draw from self.R of a Randomizable, or from the global generators. epochwise seeds those for each record.",
        )
    return (
        f"{culprit} depends on the process, or on the records that it has had before.",
        "Keep no state between records, and draw from self.R of a Randomizable or from the global generators.",
    )


def _of_a_repeat(comparison: Comparison, value: Measured) -> tuple[str, str]:
    if value.stage in (Stage.WEIGHTS, Stage.BUFFERS, Stage.STATE) and not comparison.compared[Stage.OUTPUT]:
        return "The network is built without a seed, or is loaded from a file that the run before has written.", _SEED
    return "The step draws from a generator that has no seed, or depends on the clock or on a file.", _SEED


def _of_ranks(comparison: Comparison, value: Measured) -> tuple[str, str]:
    if value.stage is Stage.OUTPUT and value.kind:
        what = {"BatchNorm": "takes its statistics from", "dropout": "draws its mask for"}.get(value.kind)
        if what:
            remedy = _INVARIANT if value.moment.trains else "Call network.eval() before you evaluate."
            return f"This {value.kind} layer {what} each rank's part of the batch.", remedy
    if value.stage in (Stage.OUTPUT, Stage.BUFFERS):
        return (
            "This layer, or the code before it, mixes the samples of a batch or draws random numbers.",
            f"{_INVARIANT} Replace F.dropout by a layer, and draw other numbers with epochwise.per_sample. Train "
            "without TorchScript, and without track_running_stats in InstanceNorm.",
        )
    if value.stage is Stage.GRADIENT:
        return _of_gradients(comparison, value)
    if value.kind == PLATEAU:
        return (
            "The scheduler gets one rank's own loss or score, or a mean over steps, so the ranks' rates may part.",
            "Give it report['loss'] of the loader or the engine, or a score that is pooled by gather.",
        )
    if value.stage is Stage.SCORE:
        return "The metric depends on how the records are split.", "Compute it for each record, and pool it by gather."
    if value.stage is Stage.SETTING:
        return (
            "This setting depends on the number of ranks, on len(loader), or on one rank's own loss or score.",
            "Base it on the global batch, on epochwise.steps_per_epoch(loader), and on step_loss or gathered scores.",
        )
    return (
        "The ranks build or change the weights each in their own way.",
        "Give all ranks one seed, wrap the network in DistributedDataParallel, and run the same updates on all.",
    )


def _of_gradients(comparison: Comparison, value: Measured) -> tuple[str, str]:
    def joined(values: list[Measured], rank: int) -> np.ndarray:
        return np.concatenate([[], *(x.sketch for x in values if x.stage is Stage.GRADIENT and x.rank == rank)])

    def is_near(one: np.ndarray, other: np.ndarray, share: float) -> bool:
        return one.shape == other.shape and math.dist(one, other) <= share * math.hypot(*one)

    counts, theirs = comparison.other.steps[value.moment][0].counts, comparison.other.values[value.moment]
    whole, own = joined(comparison.first.values[value.moment], 0), joined(theirs, 0)
    if not is_near(own, joined(theirs, 1), 1e-3):
        return (
            "The ranks do not average their gradients.",
            "Wrap the network in DistributedDataParallel, and call that.",
        )
    if losses := comparison.other.all(OverTheBatch):
        return f"{losses[0].loss} is no mean over samples, and each rank computes it on its own part.", _GLOBAL_LOSS
    if is_near(whole, own * len(counts), 0.1):
        return (
            f"The loss is a sum over samples, and DDP averages the ranks, so the gradient is 1/{len(counts)} of it.",
            "Pass reduction='sum' to prepare or PipelineHandler.",
        )
    whole_outputs = (x for x in comparison.first.values[value.moment] if x.stage is Stage.OUTPUT and len(x.samples) > 1)
    if layer := next((x.name for x in whole_outputs if re.match(r"\w*(Drop|BatchNorm)", x.name)), None):
        return (
            f"{layer} could not be compared, because it does not get one row for each sample, as under a sliding "
            "window. Either it depends on how the step is split, or the loss is no mean over samples.",
            "Give the network the whole batch in one call, or do without that layer. If the gradient still differs, "
            "wrap the loss in epochwise.GlobalLoss.",
        )
    if len(set(counts)) > 1:
        return (
            "This step is uneven, and the gradient has not got its weight. The network may be missing from network=, "
            "the batch may be a copy from another step, or the loss may be no mean over samples.",
            f"Pass every trained network as network=. For copies, pass drop_last=True. For the loss: {_GLOBAL_LOSS}",
        )
    return "The loss is no mean over samples, as with class weights, a mask, or pairs of samples.", _GLOBAL_LOSS


def _of_a_resume(_: Comparison, value: Measured) -> tuple[str, str]:
    if value.stage is Stage.STATE:
        return f"The checkpoint lacks {value.name.partition('[')[0]} ({value.kind}), so it starts afresh.", _PARTS
    if value.kind == PLATEAU:
        return (
            "The scheduler gets a value that lacks the steps before the stop, such as a running sum of the loss.",
            "Give it report['loss'] of the loader or the engine, or keep the sum in a dict among parts=.",
        )
    what = {
        Stage.SETTING: "a scheduler, or a counter that sets this",
        Stage.WEIGHTS: "the optimizer" if value.kind else "this network, such as an average of weights",
        Stage.SCORE: "the list or the metric that holds the results",
    }.get(value.stage, "something that the step depends on, such as a counter or a generator of your own")
    return f"The checkpoint lacks {what}.", _PARTS
