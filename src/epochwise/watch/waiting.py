"""Advice for a job that spends much of its time waiting for data."""

from epochwise.feed.report import EpochReported
from epochwise.utils.events import on

_NOTABLE_WAIT_SECONDS = 1.0


@on(EpochReported)
def _advise(event: EpochReported) -> None:
    run, summary, report = event.run, event.summary, event.report
    waited = report["wait_seconds"]
    is_filling = report["cache_misses"] > 0  # The first epoch of a cache is slow by design.
    if summary is None or is_filling or waited <= max(event.seconds / 5, _NOTABLE_WAIT_SECONDS):
        return
    advice = [f"more num_workers than {summary.workers}"]
    if summary.starts_workers:
        advice.append("persistent_workers=True or a ThreadLoader, if epochs are short")
    if report["cache_hits"]:
        advice.append("move deterministic transforms before the first random one")
    elif not run.options.caches:
        advice.append("cache=True")
    if run.once.first("waiting"):
        run.logger.warning(
            f"epochwise: waiting for the data of {run.role.name} took {min(waited / event.seconds, 1):.0%} of epoch "
            f"{event.epoch}. Things to try: {'; '.join(advice)}. `epochwise profile` shows what each would gain."
        )
