"""The way into this room: from a recipe and a plan to batches."""

from typing import Any

from epochwise.loading.crew import Crew
from epochwise.loading.plan import Plan
from epochwise.loading.pulled import PulledReading
from epochwise.loading.reading import Reading
from epochwise.loading.scanned import ScannedReading
from epochwise.sources.kinds import Opaque, Sharded
from epochwise.sources.recipe import Recipe


def open_reading(data: Any, recipe: Recipe, plan: Plan, crew: Crew) -> Reading:
    kind = PulledReading if isinstance(recipe.source, Sharded | Opaque) else ScannedReading
    return kind(data, recipe, plan, crew)
