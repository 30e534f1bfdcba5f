"""Hints about the user's datasets and transforms."""

import itertools

from monai.data import CacheDataset, get_track_meta
from monai.transforms import Orientation, Spacing

from epochwise.cache.transform import is_deterministic
from epochwise.feed.sameness import RanksHaveRead
from epochwise.feed.seed_trials import overlaps
from epochwise.loading.pool import LoadingBegins
from epochwise.sources.load import Load
from epochwise.utils.events import on
from epochwise.utils.messages import warn
from epochwise.utils.pipeline import leaves
from epochwise.utils.walk import reachable


@on(RanksHaveRead)
def _look_for_overlap(event: RanksHaveRead) -> None:
    """One seed would not end this overlap, so the data has a generator of its own, or draws with replacement."""
    if overlaps(event.marks):
        warn(
            "With presharded=True, some records have come on more than one rank. If your data shuffles all records and "
            "then takes its rank's part, others are lost: give that shuffle the same seed on all ranks."
        )


@on(LoadingBegins)
def _look_for_lost_affines(event: LoadingBegins) -> None:
    spec = event.spec
    if get_track_meta():
        return
    things = list(reachable((spec.source.load, spec.source.dataset)))
    filled = filter(_keeps_affines, things)
    starts = [
        leaf.transform for each in filled for leaf in itertools.takewhile(is_deterministic, leaves(each.transform))
    ]
    done = {id(thing) for start in starts for thing in reachable(start)}
    things = [thing for thing in things if id(thing) not in done]
    if needy := sorted({type(thing).__name__ for thing in things if isinstance(thing, Spacing | Orientation)}):
        warn(
            f"{' and '.join(needy)} need each image's affine, but set_track_meta(False) discards it, so they work on "
            "an identity affine and give other shapes and voxels. Call set_track_meta(True), and drop the metadata "
            "at the end of the pipeline with EnsureTyped(track_meta=False)."
        )


def _keeps_affines(thing: object) -> bool:
    """Whether the deterministic start of its transform runs, or has run, with tracking on for every record."""
    if isinstance(thing, Load) and thing.cached is not None:
        return bool(thing.cached.track_meta) and (thing.cache_num is None or thing.cache_num >= len(thing))
    return isinstance(thing, CacheDataset) and _is_filled(thing)


def _is_filled(dataset: CacheDataset) -> bool:
    whole = dataset.cache_num >= len(dataset) and type(dataset._cache) is list
    return whole and all(each is not None for each in dataset._cache)
