"""The changes that a bundle's config needs before anything is built from it. The files stay as they are."""

import ast
import inspect
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from monai.bundle import ConfigParser
from monai.data import partition_dataset

from epochwise.cache.dataset import SharedCacheDataset
from epochwise.utils.distributed import has_group

_GLOBAL = "epochwise_edits"  # the name under which the config's expressions reach this module
_REFERENCE = re.compile(r"@(\w+(?:(?:::|#)\w+)*)")
_SUBCLASSES = re.compile(r"(monai\.apps\.(datasets\.)?)?(Decathlon|MedNIST|Tcia)Dataset")  # of CacheDataset
_PARTITION = re.compile(r"(?:monai\.data\.(?:\w+\.)?)?partition_dataset")
_PART_COUNTS = ("ratios", "num_partitions")
_ABOUT_RANKS = re.compile(r"world_size|get_rank|\bRANK\b", re.IGNORECASE)


def shared_cache_dataset(
    data: Any, transform: Any = None, cache_num: int = sys.maxsize, cache_rate: float = 1.0, *_: object, **__: object
) -> SharedCacheDataset:
    """Replaces `CacheDataset`. Its other arguments control filling and copying, which the shared cache does not do."""
    return SharedCacheDataset(data, transform, cache_rate=float(cache_rate), cache_num=int(cache_num))


class _Parts(list[object]):
    """The parts that `partition_dataset` has made, one for each rank. A rank that takes its own gets all records."""

    whole: object

    def __getitem__(self, index: Any) -> Any:
        return self.whole if index == _rank_and_size()[0] else super().__getitem__(index)


def whole_for_every_rank(*args: Any, **kwargs: Any) -> list[object]:
    """Replaces `partition_dataset`, so that epochwise can deal all records, without padding.

    The config's text only says where to look. A split is undone if rank r of W is seen to take part r of W. Any other
    split stays, and if the ranks' records then differ, that is an error.
    """
    parts = _Parts(partition_dataset(*args, **kwargs))
    arguments = inspect.signature(partition_dataset).bind(*args, **kwargs).arguments
    arguments.update(num_partitions=1, ratios=None)
    (parts.whole,) = partition_dataset(**arguments)
    return parts if len(parts) == _rank_and_size()[1] else list(parts)


def _rank_and_size() -> tuple[int, int]:
    if has_group():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def edit_config(parser: ConfigParser, *, deals: bool = True) -> Iterator[str]:
    """Edit the config, and yield a line for the log about each change. Splits stay unless epochwise `deals`."""
    parser.globals[_GLOBAL] = sys.modules[__name__]
    parser.resolve_macro_and_relative_ids()
    for name, value in list(_items(parser.get())):
        if _swap(parser, name, value, "CacheDataset", shared_cache_dataset.__name__):
            yield f"'{name}' uses the shared cache in place of CacheDataset"
        if isinstance(value, dict) and _SUBCLASSES.fullmatch(str(value.get("_target_"))):
            value["runtime_cache"] = True
            yield f"'{name}' uses the shared cache, and does not fill one of its own"
        value = parser.get(name)
        for_ranks = _splits_for_ranks(parser, value) if deals else []
        if any(for_ranks) and _swap(parser, name, value, "partition_dataset", whole_for_every_rank.__name__, for_ranks):
            yield f"'{name}' gives a rank all records in place of its own part, as the records are dealt to the ranks"


def _items(config: object, name: str = "") -> Iterator[tuple[str, object]]:
    if name:
        yield name, config
    if isinstance(config, dict | list):
        for key, value in config.items() if isinstance(config, dict) else enumerate(config):
            if key != "_meta_":
                yield from _items(value, f"{name}::{key}" if name else str(key))


def _swap(parser: ConfigParser, name: str, value: object, old: str, new: str, chosen: list[bool] | None = None) -> bool:
    """Replace MONAI's `old` by this module's `new` in one item, and return whether anything changed.

    `chosen` says for each call in an expression whether to replace it. By default all are replaced.
    """
    stock = rf"(?:monai\.data\.(?:\w+\.)?)?{old}"
    if isinstance(value, dict) and re.fullmatch(stock, str(value.get("_target_"))):
        value["_target_"] = f"{__name__}.{new}"
        return True
    if isinstance(value, str) and value.startswith("$"):
        choices = iter(chosen or ())
        call = rf"(?<![\w.]){stock}\("
        changed = re.sub(call, lambda found: f"{_GLOBAL}.{new}(" if next(choices, not chosen) else found[0], value)
        if changed != value:
            parser[name] = changed
            return True
    return False


def _splits_for_ranks(parser: ConfigParser, value: object) -> list[bool]:
    """For each call of `partition_dataset`: whether its number of parts, or the part taken, refers to the ranks.

    A split into folds for cross-validation must stay, also if its data or its seed has to do with ranks.
    """
    if isinstance(value, dict) and _PARTITION.fullmatch(str(value.get("_target_"))):
        return [_is_about_ranks(parser, [value.get(name) for name in _PART_COUNTS], set())]
    if not isinstance(value, str) or not value.startswith("$") or not _PARTITION.search(value):
        return []
    try:
        tree = ast.parse(_REFERENCE.sub(lambda found: repr(found[0]), value[1:]).strip())
    except SyntaxError:
        return []
    nodes = list(ast.walk(tree))
    indices = {node.value: node.slice for node in nodes if isinstance(node, ast.Subscript)}
    calls = [node for node in nodes if isinstance(node, ast.Call) and _PARTITION.fullmatch(ast.unparse(node.func))]
    verdicts = []
    for call in sorted(calls, key=lambda node: (node.lineno, node.col_offset)):
        deciding = [*call.args[1:3], *(each.value for each in call.keywords if each.arg in (*_PART_COUNTS, None))]
        deciding += [indices[call]] if call in indices else []
        verdicts.append(_is_about_ranks(parser, list(map(ast.unparse, deciding)), set()))
    return verdicts


def _is_about_ranks(parser: ConfigParser, value: object, seen: set[str]) -> bool:
    references = set(_REFERENCE.findall(str(value))) - seen
    seen |= references
    return bool(_ABOUT_RANKS.search(str(value))) or any(
        _is_about_ranks(parser, parser.get(each), seen) for each in references
    )
