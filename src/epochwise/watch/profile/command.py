"""Makes the run of `epochwise profile`, and prints its report."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from epochwise.watch.profile.figures import Figures, advice_for, costs_of
from epochwise.watch.profile.spans import Span, TimedPass, timeline
from epochwise.watch.trial.command import NEVER_USED, add_script_arguments, cores, launcher_for, refuse


def add_profile(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trace", type=Path, metavar="FILE", help="write a timeline that Perfetto opens")
    add_script_arguments(parser, _profile, steps=12)


def _profile(options: argparse.Namespace) -> None:
    if options.trace and (options.trace.is_dir() or not options.trace.parent.is_dir()):
        refuse(f"--trace must be a file in a folder that exists, got {options.trace}.")
    with launcher_for(options, ranks=1) as launcher:
        run = launcher.run("a cold and a warm epoch on one rank", "epochwise.watch.profile.timer", options.steps)
    passes = sorted((each for each in run.notes if isinstance(each, TimedPass)), key=lambda x: (not x.trains, x.start))
    if run.failure or not passes:
        refuse(run.failure or NEVER_USED)
    spans = sorted((each for each in run.notes if isinstance(each, Span)), key=lambda each: each.start)
    print("\n".join(_report([Figures(each, spans) for each in passes if each.loader == passes[0].loader][:2], spans)))
    if options.trace:
        options.trace.write_text(json.dumps(timeline(spans)))
        print(f"Open {options.trace} at https://ui.perfetto.dev for the timeline.", file=sys.stderr)


def _report(passes: list[Figures], spans: list[Span]) -> Iterator[str]:
    cold, warm, last = passes[0], passes[1] if len(passes) > 1 else None, passes[-1]
    timed = last.timed
    yield f"{len(timed.steps)} steps of {timed.loader}, with num_workers={timed.workers}"
    for name, each in zip(("cold", "warm"), passes):
        yield (
            f"{name}: a step takes {_ms(each.step)} ms, and waits {each.wait / each.step:.0%} of that for data. "
            f"The first batch takes {_ms(each.startup)} ms."
        )
    if costs := costs_of(cold, warm, spans):
        width = max(len("ms for each record"), *(len(each.span.name) for each in costs))
        yield f"\n{'ms for each record':<{width}}{'cold':>9}{'warm':>9}  where"
        for span, before, after, _ in costs:
            where = "cached" if after is None and (warm or span.end < cold.timed.start) else span.where
            yield f"{span.name:<{width}}{_ms(before):>9}{_ms(after):>9}  {where}"
    yield f"\nLoading a batch takes {_ms(last.load)} ms in all."
    if warm is None:
        yield "The script made one pass only, so there are no warm figures."
    elif timed.misses:
        yield f"The cache missed {timed.misses} records of the warm epoch, as it is full or they were new."
    advice = advice_for(last, costs, cores())
    for gain, text in advice:
        yield f"- {text}: a step could take {_ms(last.step - gain)} ms, {gain / last.step:.0%} less."
    if not advice:
        yield "No change to the cache, the workers or the device would gain more than 5% of a step."


def _ms(seconds: float | None) -> str:
    return "-" if seconds is None else f"{1000 * seconds:,.1f}"
