"""Reads checkpoints of format 1, which named a bundle's parts by their ids in its config."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from epochwise.resume.parts import SCHEDULERS
from epochwise.resume.values import Values
from epochwise.saving.optimizers import Optimizer
from epochwise.saving.parts import Network, Part, Switches
from epochwise.saving.plain import from_plain, to_plain
from epochwise.utils.messages import warn
from epochwise.utils.walk import reachable


def classes_in(parts: Mapping[str, Part]) -> list[Any]:
    """The classes that loading must allow, because format 1 pickled a nested scheduler together with its optimizer."""
    held = (each for part in parts.values() if isinstance(part.thing, SCHEDULERS) for each in reachable(part.thing))
    optimizers = (type(part.thing) for part in parts.values() if isinstance(part, Optimizer))
    return [defaultdict, dict, *optimizers, *(type(each) for each in held if isinstance(each, SCHEDULERS))]


def upgrade(checkpoint: dict[str, Any], parts: Mapping[str, Part], built: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a checkpoint to today's names of the parts.

    `built` has the objects that the bundle's config has built, by id. If it is empty, each saved state goes to the part
    whose state has the same keys.
    """
    old: dict[str, Any] = {name: dict(state) for name, state in checkpoint["parts"].items()}
    states = {}
    by_id = {name[1:]: state for name, state in old.items() if name.startswith("@")}
    for name, part in parts.items():
        if name in old:
            states[name] = old[name]
        elif not isinstance(part, Network | Optimizer | Switches | Values):
            keys = set(from_plain(part.save())) - {"folder", "metrics"}
            named = [state for id, state in by_id.items() if _stands_for(built.get(id), part.thing)]
            alike = [state for state in by_id.values() if not built and name != "scores" and set(state) == keys]
            states[name] = next(iter(named or alike), None)
            if states[name] is None and not part.is_optional and name != "scores":
                warn(f"This checkpoint is from epochwise 0.1, which did not save {name!r}. That starts afresh.")
    return {"trainer": old["trainer"], "parts": to_plain(states, lambda value: value)}


def _stands_for(built: Any, thing: Any) -> bool:
    return built is thing or getattr(built, "_key_metric_checkpoint", None) is thing
