"""Joins what several ranks have collected in a part, without the entries of cases that are no longer done.

It works on saved states. Like `gather`, it takes a list or a dict that has gained one entry for each record, or for
each sample, to hold their results in their order.
"""

import contextlib
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from epochwise.saving.parts import Container, Part, Switches, checksum


class Inseparable(Exception):
    """A state, such as a sum, does not show what each case has added. The argument names its owner."""


class Collected(NamedTuple):
    state: Any
    cases: Sequence[int]  # the mark of each sample that its rank has run


def joined_part(name: str, part: Part, start: Any, ranks: Sequence[Collected], stale: Collection[int]) -> object:
    """The state that one rank would have after the cases of all. `start` is the state from before any case."""
    if isinstance(part, Switches):
        return start
    if not isinstance(part, Container) and checksum(start) == checksum({"rows": None}):
        # This is one of MONAI's metrics, which makes its columns at its first case.
        start = {"rows": [[] for _ in ranks[0].state["rows"] or ()] or None}
    is_list = isinstance(part, Container) and isinstance(part.thing, list)
    try:
        if not is_list:
            return _joined(start, ranks, stale)
        lists = [Collected(list(state["value"].values()), cases) for state, cases in ranks]
        return {"value": dict(enumerate(_joined(list(start["value"].values()), lists, stale)))}
    except Inseparable:
        raise Inseparable(name) from None


def _joined(start: Any, ranks: Sequence[Collected], stale: Collection[int]) -> Any:
    if all(checksum(each.state) == checksum(start) for each in ranks):
        return start
    kinds = {type(each.state) for each in ranks}
    if kinds not in ({list}, {dict}) or type(start) not in (*kinds, type(None)):
        raise Inseparable
    start = kinds.pop()() if start is None else start
    readings = []
    for read in (_by_rows, _by_columns):
        with contextlib.suppress(Inseparable):
            readings.append(read(start, ranks, stale))
    # With as many cases as columns both readings may fit, and then nothing shows which one is meant.
    if len({checksum(each) for each in readings}) != 1:
        raise Inseparable
    return readings[0]


def _by_rows(start: Any, ranks: Sequence[Collected], stale: Collection[int]) -> object:
    """The container has gained an entry for each case."""
    first = _entries(start)
    entries = list(first)
    for state, cases in ranks:
        own = _entries(state)
        old, new = own[: len(first)], own[len(first) :]
        owners = cases if len(new) == len(cases) else list(dict.fromkeys(cases))
        if len(new) != len(owners) or checksum(old) != checksum(first):
            raise Inseparable
        entries += [entry for entry, case in zip(new, owners) if case not in stale]
    if isinstance(start, dict) and len(dict(entries)) < len(entries):
        raise Inseparable
    return type(start)(entries)


def _by_columns(start: Any, ranks: Sequence[Collected], stale: Collection[int]) -> object:
    """The container holds others that have gained such entries, as `{"dice": [...], "names": [...]}` does."""
    tables = [each.state if isinstance(start, dict) else dict(enumerate(each.state)) for each in ranks]
    first = start if isinstance(start, dict) else dict(enumerate(start))
    if any(table.keys() != tables[0].keys() for table in tables):
        raise Inseparable
    columns = {
        key: _joined(first.get(key), [Collected(table[key], each.cases) for table, each in zip(tables, ranks)], stale)
        for key in tables[0]
    }
    return columns if isinstance(start, dict) else list(columns.values())


def _entries(container: Any) -> list[Any]:
    return list(container.items()) if isinstance(container, dict) else container
