"""`set_epoch` on datasets and samplers: epochwise calls it, unless it has heard the user do so.

To hear the calls, the method is wrapped in its class, where it does what it did. A wrapper on the object itself would
go along into copies and pickles of it.
"""

import contextlib
import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import FunctionType

from torch.utils.data import DistributedSampler, IterableDataset

from epochwise.order.position import Position
from epochwise.utils.messages import Once, is_collecting
from epochwise.utils.walk import defines, reachable


@dataclass
class _Calls:
    """The calls of `set_epoch` on one object."""

    by_user: int = 0  # how many the user has made
    number: int | None = None  # of the user's latest call, if that had a whole number
    stands: bool = False  # whether epochwise has made none since


_calls: dict[int, _Calls] = {}  # by the id of each object that epochwise listens to


def set_epoch(thing: object, number: int) -> None:
    """Call the method if there is one, unless the user has just done so."""
    calls, method = _calls.get(id(thing), _Calls()), getattr(thing, "set_epoch", None)
    if callable(method) and not (calls.stands and calls.number in (number, None)) and _takes_a_number(method):
        with Once().filtering():
            method(number)


def _takes_a_number(method: Callable[..., object]) -> bool:
    """Only the user can call a method that needs more, such as `set_epoch(epoch, total)`."""
    try:
        inspect.signature(method).bind(0)
    except TypeError:
        return False
    except ValueError:  # A compiled method may show no signature.
        pass
    return True


def datasets_with_epochs(root: object) -> list[object]:
    """The map-style datasets that have `set_epoch`. Only the outermost count, as a wrapper passes the call on."""
    return [each[0] for each in _families(root)]


def hears_epochs(data: object, samplers: list[object]) -> list[object]:
    """The datasets and samplers of a loader that have `set_epoch`."""
    dataset = getattr(data, "dataset", data)
    return [*datasets_with_epochs(dataset), *(each for each in (*samplers, dataset) if defines(each, "set_epoch"))]


@contextlib.contextmanager
def epoch_for_a_while(things: list[object], number: int, current: int) -> Iterator[None]:
    """Give them another epoch inside the block. Afterwards each has the user's latest number again, or `current`."""
    before = {key: (each, _calls.pop(key, None)) for key, each in {id(each): each for each in things}.items()}
    try:
        for each, _ in before.values():
            set_epoch(each, number)
        yield
    finally:
        for key, (each, calls) in before.items():
            set_epoch(each, calls.number if calls and calls.stands and calls.number is not None else current)
            if calls is not None:
                _calls[key] = calls


class EpochNumbers:
    """Numbers the passes of one engine or loader, as its user does."""

    def __init__(self) -> None:
        # For each object's id: the object, and how many calls the user had made when it was first seen here.
        self._known: dict[int, tuple[object, int]] = {}
        self._datasets: list[list[object]] = []  # each map-style one, followed by those inside it
        self._orderers: list[object] = []  # the samplers and iterables, whose epoch decides the order

    def listen_to(self, data: object, samplers: list[object]) -> None:
        dataset = getattr(data, "dataset", data if isinstance(data, IterableDataset) else None)
        self._datasets = _families(dataset)
        inner = reachable(dataset, lambda each: not isinstance(each, IterableDataset))
        iterables = [each for each in inner if isinstance(each, IterableDataset)]
        self._orderers = [each for each in (*samplers, data, *iterables) if defines(each, "set_epoch")]
        things = [*self._orderers, *(each for family in self._datasets for each in family)]
        self._known = {id(each): self._known.get(id(each)) or (each, _listen(each).by_user) for each in things}

    def begin_pass(
        self, data: object, samplers: list[object], position: Position, *, is_an_epoch: bool
    ) -> tuple[Position, int | None, bool]:
        """Number the pass, and call `set_epoch` on the map-style datasets that the user leaves alone.

        It returns the position, the number that those datasets have got, and whether the user tells any dataset.
        """
        self.listen_to(data, samplers)
        position = self._numbered(position, is_an_epoch=is_an_epoch)
        number = position.current.number + (position.seeding.offset or 0)
        untold = [family[0] for family in self._datasets if not any(map(self._is_told, family))]
        for dataset in untold:
            set_epoch(dataset, number)
        return position, number if untold else None, any(any(map(self._is_told, each)) for each in self._datasets)

    def _numbered(self, position: Position, *, is_an_epoch: bool) -> Position:
        """The position with the user's numbers for the pass that begins. One that is resumed keeps those that it had.

        The first number says where the count of passes starts. After that, a `DistributedSampler`'s number chooses the
        order, as it does without epochwise. Other seeds go on counting, as a generator would go on drawing.
        """
        start, seeding = position.current, position.seeding
        if start.begun:
            return position
        if seeding.offset is None:
            heard = (_calls.get(key, _Calls()) for key in self._known)
            first = next((each.number for each in heard if each.stands and each.number is not None), start.number)
            seeding = replace(seeding, offset=first - start.number)
        told = next(filter(self._is_told, self._orderers), None) if is_an_epoch else None
        number, order_number = None if told is None else _calls[id(told)].number, None
        if number is not None and isinstance(told, DistributedSampler):
            shift = start.number + (seeding.offset or 0) - number if seeding.shift is None else seeding.shift
            seeding, order_number = replace(seeding, shift=shift), number + shift
            if seeding.upgraded_from:  # That job's sampler got the number of the pass, so its count must go on.
                number = order_number
        return replace(position, seeding=seeding, current=replace(start, users_epoch=number, order_number=order_number))

    def _is_told(self, thing: object) -> bool:
        return _calls.get(id(thing), _Calls()).by_user > self._known[id(thing)][1]


def _families(root: object) -> list[list[object]]:
    found: list[list[object]] = []
    for thing in filter(_has_epochs, reachable(root)):
        if not any(thing is each for family in found for each in family):
            found.append(list(filter(_has_epochs, reachable(thing))))
    return found


def _has_epochs(thing: object) -> bool:
    return defines(thing, "set_epoch") and defines(thing, "__getitem__") and not isinstance(thing, IterableDataset)


def _listen(thing: object) -> _Calls:
    owner = next(base for base in type(thing).__mro__ if "set_epoch" in vars(base))
    method = vars(owner)["set_epoch"]
    if not isinstance(method, FunctionType) or not type(thing).__weakrefoffset__:
        return _Calls()
    if not hasattr(method, "epochwise_wraps"):
        setattr(owner, "set_epoch", _heard(method))  # noqa: B010
    if id(thing) not in _calls:
        weakref.finalize(thing, _calls.pop, id(thing))
        # This sampler shows a call that came before anybody listened.
        earlier = thing.epoch if isinstance(thing, DistributedSampler) and "epoch" in vars(thing) else 0
        _calls[id(thing)] = _Calls(0, _whole_number(earlier), stands=bool(earlier))
    return _calls[id(thing)]


def _heard(method: FunctionType) -> object:
    @functools.wraps(method)
    def set_epoch(self: object, *args: object, **kwargs: object) -> object:
        result = method(self, *args, **kwargs)
        if (calls := _calls.get(id(self))) is not None:
            # While epochwise loads, it collects warnings. A call from there is its own, or the data's as it iterates.
            calls.stands = not is_collecting()
            if calls.stands:
                calls.by_user += 1
                calls.number = _whole_number(next(iter((*args, *kwargs.values())), None))
        return result

    vars(set_epoch)["epochwise_wraps"] = method
    return set_epoch


def _whole_number(value: object) -> int | None:
    try:
        return operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        return None
