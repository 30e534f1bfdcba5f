"""Makes the runs of `epochwise verify`, and gives a verdict for each check."""

import argparse
import json
import sys
import textwrap
from dataclasses import asdict, dataclass, replace
from itertools import dropwhile
from typing import Literal

import torch

from epochwise.watch.trial.command import COULD_NOT, NEVER_USED, add_script_arguments, count_from, launcher_for
from epochwise.watch.trial.inside import STARTS_RANKS, USES_CHECKPOINTS
from epochwise.watch.trial.launch import Finished, Launcher
from epochwise.watch.verify.causes import explain
from epochwise.watch.verify.compare import Comparison, Transcript
from epochwise.watch.verify.entries import (
    MOST_EPOCHS,
    UPDATES_UNSEEN,
    VALIDATES_LATE,
    Begun,
    Counted,
    Measured,
    Opened,
    Orders,
    Stage,
)

_RECORDER = "epochwise.watch.verify.recorder"


@dataclass(frozen=True)
class Verdict:
    check: str
    result: Literal["same", "differs", "not checked", "does not apply"]
    summary: str  # what was compared, where it differs, or why there was no check
    size: str | None = None
    cause: str | None = None
    remedy: str | None = None

    def __str__(self) -> str:
        more = [f"{name}: {text}" for name in ("size", "cause", "remedy") if (text := getattr(self, name))]
        result = self.result.upper() if self.result in ("differs", "not checked") else self.result
        return f"{self.check:<8}{result}: " + textwrap.indent("\n".join([self.summary, *more]), " " * 8).lstrip()


class Verification:
    """The first run, on one rank, and the checks that compare other runs with it."""

    def __init__(self, launcher: Launcher, ranks: int, steps: int) -> None:
        self._launcher, self._ranks, self._spread = launcher, ranks, 0.0
        orders = Orders(steps, ranks, launcher.scratch)
        run = launcher.run("one rank", _RECORDER, orders)
        last = Transcript(run.notes).all(Begun)[-1:]
        if run.failure and last and last[0].moment.trains and len({place for place, _ in last[0].records}) == 1:
            # BatchNorm1d refuses a single sample, and the real job may never have such a step.
            orders = replace(orders, fewest=max(ranks, 2))
            run = launcher.run("one rank, without the step of a single record that has failed", _RECORDER, orders)
        self.first = Transcript(run.notes)
        self.failure = run.failure or _nothing_to_compare(self.first, steps)
        sizes = {each.loader: each.batch_size for each in reversed(self.first.all(Opened))}
        lengths = frozenset(self.first.all(Counted))
        self._orders = replace(orders, batch_sizes=sizes, lengths=lengths, moments=frozenset(self.first.steps))

    def verdicts(self) -> list[Verdict]:
        repeat = Verdict("repeat", "not checked", self.failure) if self.failure else self.repeat()
        if repeat.result != "same":
            return [repeat, *(Verdict(each, "not checked", "repeat must pass first") for each in ("ranks", "resume"))]
        found = [repeat, self.ranks(), self.resume()]
        if VALIDATES_LATE in self.first.notes:
            reason = (
                f"A loader or an engine has not run in the first {MOST_EPOCHS} epochs, so only the training is "
                "compared. Give the script arguments that make it validate sooner."
            )
            found.append(Verdict("scores", "not checked", reason))
        return found

    def repeat(self, *, is_fresh: bool = True) -> Verdict:
        run = self._launcher.run("one rank again", _RECORDER, self._orders, is_fresh=is_fresh)
        return self._judge("repeat", run, _extent(self.first))

    def ranks(self) -> Verdict:
        ranks = self._ranks
        if ranks == 1:
            return Verdict("ranks", "does not apply", "--ranks is 1")
        if obstacle := next((each.obstacle for each in self.first.all(Opened) if each.obstacle), None):
            reason = f"The batches depend on the number of ranks, because {obstacle}. To skip this, pass --ranks 1."
            return Verdict("ranks", "not checked", reason)
        processes = 1 if STARTS_RANKS in self.first.notes else ranks
        run = self._launcher.run(f"{ranks} ranks", _RECORDER, self._orders, ranks=ranks, processes=processes)
        if (
            run.failure
            and any(x.on_gpu for x in self.first.all(Measured))
            and (gpus := torch.cuda.device_count()) < ranks
        ):
            reason = f"{ranks} ranks need a GPU each, and this machine has {gpus}. Pass --ranks {gpus}."
            run = replace(run, failure=f"{reason}\n{run.failure}")
        counts = {each.counts for each in run.notes if isinstance(each, Begun) and each.moment.trains}
        uneven, filler = any(len(set(each)) > 1 for each in counts), any(0 in each for each in counts)
        shapes = ", with an uneven step and a filler" if filler else ", with an uneven step but no filler"
        shapes = shapes if uneven else ", in full steps only" if counts else ""
        return self._judge("ranks", run, f"{ranks} ranks give what one gives{shapes}")

    def resume(self) -> Verdict:
        if USES_CHECKPOINTS not in self.first.notes:
            return Verdict("resume", "does not apply", "the script has no loader.resume or ResumeHandler")
        trains = any(each.trains for each in self.first.steps)
        steps = [each for each in self.first.all(Begun) if each.moment.trains == trains and each.number > 1]
        if not steps:
            return Verdict("resume", "not checked", "No epoch has a second step to be killed in. Give it more records.")
        last = steps[-1]
        place = str(last.moment) if trains else f"step {last.number}"
        orders = replace(self._orders, kill_at=(last.moment, last.number))
        killed = self._launcher.run(f"killed in {place}", _RECORDER, orders)
        if killed.failure:
            return Verdict("resume", "not checked", killed.failure)
        run = self._launcher.run("started again", _RECORDER, self._orders, is_restart=True)
        # A validation before the training has other weights after a restart.
        notes = list(dropwhile(lambda x: not (isinstance(x, Begun) and x.moment.trains == trains), run.notes))
        start = next(each for each in self.first.all(Begun) if each.moment.trains == trains)
        again = next((each for each in notes if isinstance(each, Begun)), start)
        if not run.failure and (again.moment, again.records.keys()) == (start.moment, start.records.keys()):
            reason = "The second start did not go on from a checkpoint. Give resume the same directory in each start."
            return Verdict("resume", "not checked", reason)
        both = replace(run, notes=[*killed.notes, *notes])
        return self._judge("resume", both, f"killed in {place}, and started again")

    def _judge(self, check: str, run: Finished, extent: str) -> Verdict:
        other = Transcript(run.notes)
        comparison = Comparison(
            self.first, other, is_whole=not run.failure, spread=self._spread, splits=check == "ranks"
        )
        if (found := comparison.difference) is not None:
            if found.stage is Stage.GRADIENT and found.first is None and self.first.precision == "float16":
                reason = f"The scaler skipped {found.moment} in one of the runs only. Give it a smaller init_scale."
                return Verdict(check, "not checked", reason)
            return Verdict(check, "differs", *explain(check, comparison, found))
        needed = (Stage.GRADIENT,) if any(each.trains for each in self.first.steps) else (Stage.OUTPUT, Stage.SCORE)
        if run.failure or not any(comparison.compared[each] for each in needed):
            return Verdict(check, "not checked", run.failure or "The two runs have no result in common to compare.")
        if check == "repeat":
            self._spread = comparison.largest
        rounding = f"rounding of {comparison.largest:.0e}" if comparison.largest else "exactly"
        return Verdict(check, "same", f"{extent} ({rounding})")


def _nothing_to_compare(first: Transcript, steps: int) -> str | None:
    if not first.steps:
        return NEVER_USED
    if not any(each.trains for each in first.steps):
        reason = (
            "An optimizer made a step, but no training loader went through epochwise, so no gradient was seen. Give "
            "the trainer a PipelineHandler, or prepare its loader without uneven='free'."
        )
        return reason if UPDATES_UNSEEN in first.notes else None
    if not any(map(first.updates, first.steps)):
        return (
            f"No optimizer made a step in epochs of {steps} steps. If gradients are accumulated, or a scaler skips "
            "the first steps, raise --steps. If the loader is for evaluation, pass uneven='free'."
        )
    if not any(each.sketch.any() for each in first.all(Measured) if each.stage is Stage.GRADIENT):
        return (
            "Every gradient was missing or 0 when the optimizer made its steps, so there is no training to compare. "
            "Give it the parameters of the network that runs, and call its step between backward and zero_grad."
        )
    return None


def _extent(first: Transcript) -> str:
    steps = sum(each.trains for each in first.steps)
    evaluated = len({(x.moment, place) for x in first.all(Begun) if not x.moment.trains for place, _ in x.records})
    has_scores = any(each.stage is Stage.SCORE for each in first.all(Measured))
    scores = f"{evaluated} evaluated records {'with their' if has_scores else 'without'} scores"
    return f"{steps} training steps, and {scores if evaluated else 'no validation'}" if steps else scores


def status_of(verdicts: list[Verdict]) -> int:
    results = {each.result for each in verdicts}
    return 1 if "differs" in results else COULD_NOT if "not checked" in results else 0


def add_verify(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=count_from(1), default=2, metavar="N", help="to compare with one (default: 2)")
    parser.add_argument("--json", action="store_true", help="print the answer as JSON")
    add_script_arguments(parser, _verify, steps=3)


def _verify(options: argparse.Namespace) -> None:
    with launcher_for(options, options.ranks) as launcher:
        verdicts = Verification(launcher, options.ranks, options.steps).verdicts()
    status = status_of(verdicts)
    answer = {"status": status, "checks": [asdict(each) for each in verdicts]}
    print(json.dumps(answer, indent=2) if options.json else "\n".join(map(str, verdicts)))
    sys.exit(status)
