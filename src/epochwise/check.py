"""A dry run: what a loader would do on several ranks, found out in one process."""

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from epochwise.engines.idist import pretending
from epochwise.feed.dry_run import DryEpoch, DryRun
from epochwise.utils.generators import globals_kept
from epochwise.utils.messages import brief, collecting, require_count, require_switch, summary


@dataclass
class CheckReport:
    """What `check` found. The counts of lost and repeated records are those of the worst epoch.

    Attributes:
        records: How many records all ranks together got in the first epoch.
        steps: How many steps each rank had in the first epoch.
        lost: How many records reached no rank.
        repeated: How many records came once too often.
        uneven_ranks: The ranks have different numbers of steps, so DDP would hang without epochwise.
        ranks_disagree: The ranks see different data, or see it in different orders.
        not_repeatable: A second run gave another order.
        same_shuffle: Every epoch is shuffled in the same way.
        cannot_restart: An epoch was empty, or a later one raised an error.
        notes: The warnings that came up, and what could not be checked.
        bad_records: With `load=True`, each record that failed to load, with its error.
        ok: Whether no fault was found.

    Example:
        report = epochwise.check(lambda: DataLoader(files), world_size=2, handlers=False)
        assert report.repeated == len(files)  # Without epochwise, both ranks would read every record.
    """

    records: int
    steps: list[int]  # of each rank, in the first epoch
    lost: int = 0
    repeated: int = 0
    uneven_ranks: bool = False
    ranks_disagree: bool = False
    not_repeatable: bool = False
    same_shuffle: bool = False
    cannot_restart: bool = False
    notes: list[str] = field(default_factory=list)
    bad_records: list[str] = field(default_factory=list)  # each with its error, if they were loaded

    @property
    def ok(self) -> bool:
        return not self.bad_records and not any(getattr(self, name) for name in _FINDINGS)

    def __str__(self) -> str:
        steps = self.steps[0] if len(set(self.steps)) == 1 else f"{min(self.steps)} to {max(self.steps)}"
        lines = [f"{self.records} records on {len(self.steps)} ranks, {steps} steps of their own"]
        for name, (label, remedy) in _FINDINGS.items():
            found = getattr(self, name)
            shown = ("yes" if found else "no") if isinstance(found, bool) else found
            lines.append(f"  {label:<28}{shown:>7}   {remedy if found else ''}".rstrip())
        lines += [f"  failed to load: {each}" for each in self.bad_records]
        return "\n".join([*lines, *(f"  note: {note}" for note in self.notes)])


_FINDINGS = {
    "lost": ("lost records", "a split that is applied twice, drop_last, or random items that need key="),
    "repeated": ("repeated records", "ranks or workers that read the same data, or padding"),
    "uneven_ranks": ("uneven ranks", "DDP would hang"),
    "ranks_disagree": ("ranks see different sources", "drop your own split, or pass presharded=True"),
    "not_repeatable": ("order is not repeatable", "sort directory listings, and seed shuffles"),
    "same_shuffle": ("same shuffle in each epoch", "the shuffle needs the epoch, as from set_epoch"),
    "cannot_restart": ("source cannot restart", "pass restart=, or give Stream a function"),
}


def check(
    make_loader: Callable[..., object],
    world_size: int = 1,
    *,
    handlers: bool = True,
    epochs: int = 2,
    presharded: bool = False,
    key: Callable[..., object] | None = None,
    max_steps: int = 100_000,
    load: bool = False,
) -> CheckReport:
    """Find lost and repeated records before you train, by going through a loader as each rank would, in one process.

    It prints a short table and returns a `CheckReport`. If the dataset is made of records and a transform, the
    transform runs only with `load=True`.

    Args:
        make_loader: A function that builds the loader afresh: `f()`, `f(rank)` or `f(rank, world_size)`. While it
            runs, `torch.distributed.get_rank()` and `get_world_size()` answer for the simulated rank.
        world_size: The number of ranks to simulate.
        handlers: Whether to judge the loader as it would run under a `PipelineHandler`, or as it is.
        epochs: How many epochs to go through.
        presharded: As for `PipelineHandler`.
        key: A function from a record to its identity. An `IterableDataset` of your own needs it if its items are
            random.
        max_steps: Stop each epoch after this many steps. Lost and repeated records are then not counted.
        load: Also load every record once, with a progress bar, and list those that fail.

    Example:
        assert epochwise.check(lambda: DataLoader(files, batch_size=2, shuffle=True), world_size=4).ok
    """
    if not callable(make_loader):
        raise TypeError(f"make_loader must be a function that builds the loader, got a {type(make_loader).__name__}.")
    for name, value, least in (("world_size", world_size, 1), ("epochs", epochs, 2), ("max_steps", max_steps, 1)):
        require_count(name, value, least)
    for name, switch in (("handlers", handlers), ("presharded", presharded), ("load", load)):
        require_switch(name, switch)
    if key is not None and not callable(key):
        raise TypeError(f"key must be a function from a record to its identity, got {brief(key)}.")
    dry = DryRun(world_size, handlers=handlers, presharded=presharded, key=key, max_steps=max_steps)

    def as_rank(rank: int, read: Callable[..., object]) -> Any:
        with pretending(rank, world_size):
            torch.default_generator.manual_seed(0)  # as `set_determinism` would on every rank
            return read(make_loader(*(rank, world_size)[: _required_arguments(make_loader)]))

    def epochs_of(rank: int, count: int) -> list[DryEpoch]:
        return as_rank(rank, lambda loader: [dry.read(loader, rank, epoch) for epoch in range(1, count + 1)])

    notes: list[str] = []
    with globals_kept(), collecting(notes):
        dry.settle_seeds(as_rank)
        seen = [epochs_of(rank, epochs) for rank in range(world_size)]
        again = epochs_of(0, 1)[0]
        whole = [
            [as_rank(rank, lambda loader, epoch=epoch: dry.read_whole(loader, epoch)) for epoch in range(1, epochs + 1)]
            for rank in range(world_size)
        ]
        bad = []
        if load:
            for rank in range(world_size if presharded else 1):
                bad += as_rank(rank, dry.bad_records)
    report = _judge(seen, whole, dealt=handlers and not presharded, handlers=handlers)
    report.bad_records = bad
    report.not_repeatable = again.records != seen[0][0].records
    report.notes += dict.fromkeys(notes)
    print(report)
    return report


def _judge(seen: list[list[DryEpoch]], whole: list[list[DryEpoch]], *, dealt: bool, handlers: bool) -> CheckReport:
    """`seen[rank][epoch]` is what a rank got. `whole[rank][epoch]` is all that its source holds."""
    first = [epochs[0] for epochs in seen]
    for each in (*first, *(epochs[0] for epochs in whole)):
        if each.error is not None:
            raise each.error
    report = CheckReport(sum(len(each.records) for each in first), [each.steps for each in first])
    for got, sources in zip(zip(*seen), zip(*whole)):
        failed = [each.error for each in got if each.error is not None]
        if report.records and (failed or not any(each.records for each in got)):
            report.cannot_restart = True
            report.notes += [f"a later epoch raised {summary(error)}" for error in failed[:1]]
            break
        expected: Counter[int] = Counter()
        for source in sources:
            expected |= Counter(source.records)
        found = Counter(record for each in got for record in each.records)
        if any(each.cut_short or each.by_chance for each in (*got, *sources)):
            report.notes[:] = [
                "lost and repeated records were not counted: the pass is too long, or is drawn at random"
            ]
        else:
            report.lost = max(report.lost, (expected - found).total())
            report.repeated = max(report.repeated, (found - expected).total())
        report.uneven_ranks |= not handlers and len({each.steps for each in got}) > 1
        report.ranks_disagree |= dealt and any(each.records != sources[0].records for each in sources)
    unchanged = all(each.records == epochs[0].records for epochs in seen for each in epochs)
    report.same_shuffle = first[0].shuffled and unchanged and report.records > 3
    if report.records == 0:
        report.cannot_restart = True
        report.notes.append("even the first epoch is empty")
    return report


def _required_arguments(function: Callable[..., object]) -> int:
    parameters = inspect.signature(function).parameters.values()
    positional = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return sum(each.default is each.empty or each.name in ("rank", "world_size") for each in positional)
