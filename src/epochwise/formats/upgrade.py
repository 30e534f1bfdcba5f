"""The one way from whatever a release has stored in a checkpoint folder to the newest format."""

from collections import defaultdict, namedtuple
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import monai.optimizers
import numpy as np
import torch
from monai.data import MetaTensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from epochwise.formats.plain import drop, from_plain, on_device, to_plain
from epochwise.formats.resume import FORMAT, Job
from epochwise.utils.messages import EpochwiseError, warn
from epochwise.utils.walk import map_leaves, reachable

_SCHEDULERS = (LRScheduler, ReduceLROnPlateau)
_PLACE_KEYS = {
    "position": "position",
    "seen": "seen",
    "trainer": "trainer",
    "metrics": "metrics",
    "own metrics": "own_metrics",
    "metric names": "metric_names",
    "metrics that lack records": "incomplete_metrics",
}


def upgrade(stored: Mapping[str, Any], job: Job) -> dict[str, Any]:
    """The content of a file in the newest format. `stored` is not changed. `read_position` upgrades its position."""
    if (version := stored["format"]) > FORMAT:
        raise ValueError(f"This checkpoint has format {version}, but this epochwise reads up to {FORMAT}. Upgrade it.")
    content = dict(stored)
    for step in (_from_1, _from_2, _from_3)[version - 1 :]:
        content = step(content, job)
    if "settings" in content:
        content["settings"] = _first_rates(content["parts"]) | content["settings"]
    return content | {"format": FORMAT}


def classes_to_allow(job: Job) -> list[type]:
    """Format 1 pickled a nested scheduler together with its optimizer, so loading must allow the job's own kinds."""
    schedulers = [part.thing for part in job.parts.values() if isinstance(part.thing, _SCHEDULERS)]
    held = [each for scheduler in schedulers for each in reachable(scheduler)]
    kinds = {type(each) for each in held if isinstance(each, (*_SCHEDULERS, torch.optim.Optimizer))}
    if not job.parts:  # Without a job, the kinds that torch and MONAI define must do.
        known = (
            each
            for module in (torch.optim, torch.optim.lr_scheduler, monai.optimizers)
            for each in vars(module).values()
        )
        kinds = {
            each for each in known if isinstance(each, type) and issubclass(each, (*_SCHEDULERS, torch.optim.Optimizer))
        }
    return [defaultdict, dict, *kinds]


def _first_rates(parts: Mapping[str, object]) -> dict[str, dict[str, float]]:
    """Earlier files lack the optimizers' settings. But a scheduler has left the first rate in each group."""
    optimizers = {name: each for name, each in parts.items() if isinstance(each, dict) and "param_groups" in each}
    return {
        name: {
            f"param_groups[{index}].initial_lr": group["initial_lr"]
            for index, group in enumerate(state["param_groups"])
            if isinstance(group.get("initial_lr"), float)
        }
        for name, state in optimizers.items()
    }


def _from_1(old: dict[str, Any], job: Job) -> dict[str, Any]:
    """Format 1 named a bundle's schedulers, evaluators and savers by their ids in its config."""
    by_id = {name[1:]: dict(state) for name, state in old["parts"].items() if name.startswith("@")}
    states: dict[str, object] = {name: dict(state) for name, state in old["parts"].items() if name[0] != "@"}
    trainer = states.pop("trainer")
    if not job.parts:  # It kept the prefix of `torch.compile`, which only the same job's own keys have.
        states = {name: _uncompiled(state) for name, state in states.items()}
    for name, part in job.parts.items():
        has_no_id = isinstance(part.thing, torch.nn.Module | torch.optim.Optimizer)
        if name not in states and not has_no_id and not name.endswith(("/switches", "values")):
            states[name] = None if name == "scores" else _state_by_id(name, by_id, job)
    return {"trainer": trainer, "parts": to_plain(states, lambda value: value)}


def _uncompiled(state: Any) -> dict[str, object]:
    return {key.replace("_orig_mod.", ""): each for key, each in state.items()}


def _state_by_id(name: str, by_id: dict[str, dict[str, object]], job: Job) -> object:
    """Without the config, it takes the one state that has the same keys as the part's."""
    part = job.parts[name]
    if job.config:
        built = {id: (each, getattr(each, "_key_metric_checkpoint", None)) for id, each in job.config.items()}
        fitting = [state for id, state in by_id.items() if any(each is part.thing for each in built.get(id, ()))]
    else:
        keys = set(from_plain(part.save())) - {"folder", "metrics"}
        fitting = [state for state in by_id.values() if set(state) == keys]
    if len({repr(to_plain(each, drop)) for each in fitting}) > 1:
        raise EpochwiseError(
            f"A checkpoint of epochwise 0.1 names its parts by their ids in a bundle's config, and several of them fit "
            f"{name!r}. Resume it with BundleWorkflow(resume_dir=...)."
        )
    if not fitting and not part.is_optional:
        warn(f"This checkpoint is from epochwise 0.1, which did not save {name!r}. That starts afresh.")
    return next(iter(fitting), None)


def _from_2(old: dict[str, Any], job: Job) -> dict[str, Any]:
    """Format 2 held the last step whole, and neither the values on the state nor the devices of tensors."""
    extra = {key: each for key, each in old.items() if key not in ("format", "parts", "shards", "generators")}
    own_keys = ("epoch_length", "iteration", "max_epochs", "max_iters", "epochwise")
    user_keys = {key: each for key, each in extra.get("trainer", {}).items() if key not in own_keys}
    values = to_plain(user_keys | extra.pop("last step", {}), drop)
    if "metrics" in extra:
        pooled, others = extra["metrics"]["pooled"], extra["metrics"]["others"]
        extra["metrics"] = {
            "pooled": {name: _placed(state, name, job) for name, state in pooled.items()},
            "others": [[_placed(state, index, job) for index, state in enumerate(own)] for own in others],
        }
    if pending := extra.get("pending"):
        event, label = pending
        name = label.rpartition(" ")[0]
        # It numbered only those handlers whose code had the name `run` in it, as that of MONAI's handler has.
        if list(job.handlers.get(event, ())).count((name, True)) > 1 and name != "ValidationHandler":
            raise EpochwiseError(
                f"This checkpoint of epochwise 0.2 was saved before the handler {label!r}, but several have that name. "
                "Resume it once with epochwise 0.3.0, which can tell them apart."
            )
    return {"parts": {"values": values} | old["parts"], "extra": extra} | _some(old, "shards", "generators")


def _placed(state: object, metric: str | int, job: Job) -> object:
    kind = job.metric_devices.get(metric, "cpu")
    return map_leaves(state, lambda leaf: on_device(leaf, kind) if torch.is_tensor(leaf) else leaf)


def _from_3(old: dict[str, Any], job: Job) -> dict[str, Any]:
    """Format 3 listed the job's generators without names, and could be saved between the handlers of an event."""
    content = old.get("state", old)
    extra = content["extra"]
    place = {new: extra[key] for key, new in _PLACE_KEYS.items() if key in extra}
    parts, by_rank = content["parts"], old.get("parts by rank", [])
    if "by rank" in extra:
        place["starts"] = [_start_notes(each["starts"]) for each in extra["by rank"]]
        last = _last_step(extra, job.rank)
        parts, *by_rank = (
            own | {"values": last | own["values"]} if "values" in own else own for own in (parts, *by_rank)
        )
    if pending := extra.get("pending"):
        place["unfired"] = pending[0], _handlers_before(pending[0], pending[1], job)
    if "state" in old:
        since, generators = content["start"], _named(content["generators"], job)
        return {"since": since, "ranks": content["ranks"], "parts": parts, "generators": generators, "place": place}
    return {
        "id": extra.get("start of the epoch") or old.get("id", ""),
        "saves": old.get("saves", 0),
        "parts": parts,
        "parts_by_rank": by_rank,
        "shards": old.get("shards"),
        "settings": old.get("settings", {}),
        "generators": [_named(each, job) for each in old.get("generators", ())],
        "place": place,
    }


def _some(content: dict[str, object], *keys: str) -> dict[str, object]:
    return {key: content[key] for key in keys if key in content}


def _named(old: dict[str, Any], job: Job) -> dict[str, object]:
    """The job's generators were listed in its own order. If their kinds differ now, none has a saved state."""
    are_alike = [kind for kind, _ in old["own"]] == [type(each).__name__ for each in job.generators.values()]
    states = [state for _, state in old["own"]] if are_alike else [None] * len(job.generators)
    own = {"own_gpu": old.get("own gpu"), "named": dict(zip(job.generators, states))}
    return _some(old, "python", "numpy", "torch", "cuda") | own


def _start_notes(old: dict[str, dict[str, dict[str, object]]]) -> object:
    return {
        event: {
            label: _some(seen, "numbers", "groups") | {"ran_an_engine": seen["ran an engine"]}
            for label, seen in notes.items()
        }
        for event, notes in old.items()
    }


def _handlers_before(event: str, label: str, job: Job) -> int:
    """A label such as "validate 2" counted the handlers of that name that hold another engine."""
    name, _, number = label.rpartition(" ")
    places = [index for index, each in enumerate(job.handlers.get(event, ())) if each == (name, True)]
    if job.handlers and len(places) < int(number):
        raise EpochwiseError(
            f"This checkpoint was saved before the handler {label!r} of {event}, which this job lacks. Build the job "
            "as it was."
        )
    return places[int(number) - 1] if job.handlers else 0


def _last_step(extra: dict[str, Any], rank: int) -> dict[str, object]:
    """The handlers that had yet to run get the last step's losses, and zeros and empty texts for the rest of it."""
    notes, trainer = from_plain((extra["by rank"][rank:] or extra["by rank"])[0]), from_plain(extra["trainer"])
    values = {name: trainer[name] if name in trainer else _blank(notes[name]) for name in ("batch", "output")}
    loss = extra.get("step loss")
    return values if loss is None else values | {"step_loss": np.float64(loss)}


def _blank(outline: tuple[Any, ...]) -> Any:
    match outline:
        case ("tensor", shape, dtype, device, None):
            return from_plain(on_device(torch.zeros(shape, dtype=dtype), device))
        case ("tensor", shape, dtype, device, meta):
            tensor = MetaTensor(_blank(("tensor", shape, dtype, device, None)))
            tensor.meta = _blank(meta) | tensor.meta
            return tensor
        case ("array", shape, dtype):
            return np.zeros(shape, dtype)[()]
        case ("dict", entries):
            return {key: _blank(each) for key, each in entries.items()}
        case ("list" | "tuple" as kind, items):
            return (list if kind == "list" else tuple)(map(_blank, items))
        case ("named tuple", fields):
            entries = _blank(fields)
            return namedtuple("Blank", entries, rename=True)(*entries.values())
        case ("object", fields):
            return SimpleNamespace(**_blank(fields))
    return outline[1]
