"""Finds map-style datasets that ignore the index and hand out their items in turn. They cannot be dealt by index."""

import dis
from typing import Any

from epochwise.sources.seeding import RecordSeeder
from epochwise.sources.survey import Survey
from epochwise.utils.forked import in_a_copy
from epochwise.utils.messages import EpochwiseError, warn

_TRIED = 4
_REMEDY = "Give each rank its own part, and pass presharded=True."


def require_index_matters(dataset: object) -> None:
    """Raise if the dataset ignores its index. Its code only raises the suspicion, which a trial must confirm."""
    if not _looks_like_a_queue(dataset):
        return
    name = type(dataset).__name__
    items = in_a_copy(lambda: _first_item_again_and_again(dataset))
    if items is None:
        warn(
            f"Records are dealt by index, but {name} seems to ignore the index. If it hands out the next item of a "
            f"queue, ranks repeat some and miss others. {_REMEDY}"
        )
    elif any(len(set(field.first)) > 1 for field in items.fields.values()):
        again = in_a_copy(lambda: _first_item_again_and_again(dataset))
        # Noise from a generator without a seed varies too, but not in the same way twice.
        repeated = {} if again is None else again.start()
        if any(len(set(values)) > 1 and repeated.get(path) == values for path, values in items.start().items()):
            raise EpochwiseError(
                f"Records are dealt by index, but {name} ignores the index and hands out the next item of a queue, so "
                f"ranks would repeat some and miss others. {_REMEDY}"
            )


def _first_item_again_and_again(dataset: Any) -> Survey:
    seeder = RecordSeeder(dataset)
    survey = Survey()
    for _ in range(min(_TRIED, len(dataset))):
        seeder.seed(0)
        survey.add(dataset[0])
    return survey


def _looks_like_a_queue(dataset: object) -> bool:
    code = getattr(getattr(type(dataset), "__getitem__", None), "__code__", None)
    if code is None or code.co_argcount < 2 or {"pop", "popleft", "next", "get_nowait"}.isdisjoint(code.co_names):
        return False
    used = (each.argval for each in dis.get_instructions(code) if "FAST" in each.opname or "CLOSURE" in each.opname)
    return all(code.co_varnames[1] not in (names if isinstance(names, tuple) else [names]) for names in used)
