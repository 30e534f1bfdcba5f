"""What the ranks tell each other when an epoch ends, and the report that they make of it."""

from dataclasses import dataclass, replace
from typing import TypedDict

from epochwise.feed.passes import EpochCounts, PassSummary, compare_ranks
from epochwise.feed.run import Role, Run
from epochwise.order.position import PassPosition
from epochwise.ranks.control import ControlGroup
from epochwise.ranks.lockstep import order_differs
from epochwise.utils.events import emit
from epochwise.utils.messages import EpochwiseError, warn


class Report(TypedDict):
    """What one epoch held, for all ranks together."""

    records: int
    steps: int
    fillers: int
    dropped: int
    wait_seconds: float
    cache_hits: int
    cache_misses: int
    skipped: int


@dataclass(frozen=True)
class EpochReported:
    run: Run
    summary: PassSummary | None
    epoch: int
    report: Report
    seconds: float


def compare_passes(own: PassSummary | None, position: PassPosition, control: ControlGroup, *, whole: bool) -> None:
    """Check that ranks which share a source have read the same pass. In lockstep, each step was checked already."""
    everyone = control.exchange(None if own is None or own.sameness is None else (own.facts, position))
    passes = [each for each in everyone if each is not None]
    if own is None or own.sameness is None or len(passes) < len(everyone):
        return
    compare_ranks([facts for facts, _ in passes], control)
    closed = all(theirs.done for _, theirs in passes)
    augmented = replace(own.sameness, control=control).at_end(own.survey, closed=closed)
    odd_ones = [rank for rank, (_, theirs) in enumerate(passes) if theirs.fingerprint != passes[0][1].fingerprint]
    if whole and odd_ones and not augmented:
        raise order_differs(control, odd_ones, "in this pass")


def report_of(counts: list[EpochCounts], role: Role) -> Report:
    """Combine the counts of all ranks. Every rank gets the same report."""
    in_lockstep = role.uneven != "free"
    return {
        "records": counts[0].records if in_lockstep else sum(each.records for each in counts),
        "steps": max(each.steps for each in counts),
        "fillers": counts[0].fillers,
        "dropped": sum(each.dropped for each in counts),
        "wait_seconds": max(each.wait_microseconds for each in counts) / 1e6,
        "cache_hits": sum(each.hits for each in counts),
        "cache_misses": sum(each.misses for each in counts),
        "skipped": counts[0].skipped if in_lockstep else sum(each.skipped for each in counts),
    }


def check_not_empty(report: Report, run: Run, epoch: int, *, needs_steps: bool) -> None:
    """Raise or warn about a pass that had no step on any rank.

    `needs_steps` says that the run is measured in steps, so that it would never end.
    """
    role, dropped = run.role, report["dropped"]
    found = f"The pass in epoch {epoch} is empty{' on all ranks' if run.control.ranks > 1 else ''}"
    if dropped:
        cause = "uneven='drop'" if role.uneven == "drop" else "drop_last=True"
        text = f"{found}: {cause} has dropped all {dropped} records. Use smaller batches or fewer ranks, or keep them."
    elif report["skipped"]:
        text = f"{found}: all {report['skipped']} records have failed to load. The log has the error of each."
    else:
        text = (
            f"{found}. Check the source, and that collate_fn keeps some of it. If it is a one-shot iterator that is "
            "now spent, give the handler restart=."
        )
    if needs_steps or (role.trains and not (dropped and role.uneven == "drop")):
        raise EpochwiseError(text)
    warn(text)


def log_report(run: Run, summary: PassSummary | None, epoch: int, report: Report, seconds: float) -> None:
    if report["skipped"] and not run.role.trains:
        cases = report["records"] + report["skipped"]
        run.logger.warning(f"epochwise: the scores lack {report['skipped']} of {cases} cases, which failed to load.")
    line = (
        "{records} records in {steps} steps, {fillers} fillers, {dropped} dropped, waited {wait_seconds:.1f} s for data"
    )
    line += ", {skipped} skipped" if report["skipped"] else ""
    if report["cache_hits"] or report["cache_misses"]:
        line += ", cache {cache_hits} hits and {cache_misses} misses"
    run.logger.info(f"Epoch[{epoch}] {line.format(**report)}")
    emit(EpochReported(run, summary, epoch, report, seconds))
