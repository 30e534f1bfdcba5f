"""What the ranks tell each other when an epoch ends, and the report that they make of it."""

from dataclasses import dataclass
from typing import TypedDict

from epochwise.feed.passes import EpochCounts, PassSummary, compare_ranks
from epochwise.feed.run import Role, Run
from epochwise.feed.sameness import require_different
from epochwise.feed.seed_trials import overlaps
from epochwise.order.position import LossSum, PassPosition
from epochwise.ranks.control import ControlGroup
from epochwise.ranks.lockstep import order_differs
from epochwise.utils.events import emit
from epochwise.utils.messages import EpochwiseError, warn


class _WithLoss(TypedDict, total=False):
    loss: float  # only if a step has had one


class Report(_WithLoss):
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
    """Check that ranks which share a source have read the same pass, and that presharded ones have not."""
    is_compared = own is not None and (own.is_shared or own.holding is not None)
    everyone = control.exchange((own.facts, position.fingerprint, own.marks) if own and is_compared else None)
    if own is None or None in everyone:
        return
    facts, fingerprints, marks = zip(*everyone)
    if not own.is_shared:
        if overlaps(marks) and all(control.exchange(own.explain_overlap is not None)) and own.explain_overlap:
            own.explain_overlap(control)
        require_different(marks, control)
        return
    compare_ranks(list(facts), control)
    count = min(map(len, marks))
    views = [(whole and fingerprint, first[:count]) for fingerprint, first in zip(fingerprints, marks)]
    if odd_ones := [rank for rank, view in enumerate(views) if view != views[0]]:
        raise order_differs(control, odd_ones, "in this pass")


def report_of(counts: list[EpochCounts], role: Role, losses: list[LossSum]) -> Report:
    """Combine the counts of all ranks. Every rank gets the same report."""
    in_lockstep = role.uneven != "free"
    report: Report = {
        "records": counts[0].records if in_lockstep else sum(each.records for each in counts),
        "steps": max(each.steps for each in counts),
        "fillers": counts[0].fillers,
        "dropped": sum(each.dropped for each in counts),
        "wait_seconds": max(each.wait_microseconds for each in counts) / 1e6,
        "cache_hits": sum(each.hits for each in counts),
        "cache_misses": sum(each.misses for each in counts),
        "skipped": counts[0].skipped if in_lockstep else sum(each.skipped for each in counts),
    }
    if samples := sum(count for _, count in losses):
        report["loss"] = sum(total for total, _ in losses) / samples
    return report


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
