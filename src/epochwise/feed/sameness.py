"""Checks that ranks which share a source do hold the same data, where the fingerprints of the steps cannot tell."""

from dataclasses import dataclass, replace
from typing import Any, TypeVar

from epochwise.loading.pool import WorkerPool
from epochwise.ranks.control import ControlGroup
from epochwise.ranks.lockstep import order_differs
from epochwise.sources.own_order import may_have_own_order
from epochwise.sources.protocol import PassConfig
from epochwise.sources.spec import LoaderSpec
from epochwise.sources.survey import Survey, Verdict, differing, judge
from epochwise.sources.tasks import Task
from epochwise.utils.messages import EpochwiseError, Once, warn

T = TypeVar("T")


class OwnOrder:
    """Decides, once for each loader, whether presharded ranks each shuffle with a seed of their own."""

    def __init__(self) -> None:
        self._data: Any = self  # a placeholder that is no loader, so that the first loader counts as new
        self._allowed = True

    def settle(self, spec: LoaderSpec, config: PassConfig, control: ControlGroup, *, together: bool) -> PassConfig:
        """Return `config` with the decision in it.

        Deciding is a collective, so it needs all ranks to begin this pass `together`. Otherwise the last decision
        stands.
        """
        if config.seeds_by_names or config.deal or config.ranks == 1 or not (config.seeded and config.rank_seeds):
            return config
        if together and any(control.exchange(spec.data is not self._data)):
            self._allowed = may_have_own_order(spec.data, spec.source, config, control.exchange)
            self._data = spec.data
        return replace(config, rank_seeds=self._allowed)


@dataclass
class Sameness:
    """Compares the ranks' data. Every method is a collective. The object holds no batch, so it may outlive its pass."""

    spec: LoaderSpec
    config: PassConfig
    control: ControlGroup
    once: Once

    def before_loading(self) -> None:
        """Compare what a map-style dataset holds. Only if that differs are a few records loaded."""
        is_new = self.once.first(f"holdings of {id(self.spec.data)} {self.spec.source.length}")
        everyone = self._from_all(self.spec.source.holdings() if is_new else None)
        if not everyone or (len({each.state for each in everyone}) == 1 and everyone[0].state is not None):
            return
        surveys, verdict = self._probe()
        lists = {each.records for each in everyone}
        if verdict is Verdict.DIFFERENT or (verdict is Verdict.UNKNOWN and len(lists) > 1 and not self.config.key):
            raise self._error(surveys)
        if verdict is Verdict.UNKNOWN and lists == {None}:
            self._doubt()

    def at_first_step(self, own: Survey | None) -> bool:
        """Raise if the ranks' first items are different data.

        Return whether they differ in what may be augmentation.
        """
        surveys = self._from_all(own)
        if not surveys:
            return False
        verdict, odd = judge(surveys, strict=self._strict), differing(surveys)
        excused = self.spec.source.probe(self.config) is not None and verdict is not Verdict.UNKNOWN
        if verdict is Verdict.DIFFERENT or (odd and self._strict and not excused):
            raise self._error(surveys)
        return bool(odd)

    def at_end(self, own: Survey | None, *, closed: bool) -> bool:
        """Like `at_first_step`, for the whole pass. If the pass is `closed`, its first items may be loaded again."""
        surveys = self._from_all(own)
        if not surveys:
            return False
        verdict, odd = judge(surveys, strict=self._strict), differing(surveys)
        if verdict is Verdict.DIFFERENT:
            raise self._error(surveys)
        if verdict is not Verdict.SAME and odd and closed and self.once.first(f"probed {self._name}"):
            verdict = Verdict.DIFFERENT if self._probe()[1] is Verdict.DIFFERENT else verdict
        if verdict is Verdict.DIFFERENT or (verdict is Verdict.UNKNOWN and odd and self._strict):
            raise self._error(surveys)
        if verdict is Verdict.UNKNOWN:
            self._doubt()
        return bool(odd)

    @property
    def _strict(self) -> bool:
        # Its records are compared before any transform, so augmentation cannot explain a difference.
        return self.spec.source.separable

    @property
    def _name(self) -> str:
        dataset = self.spec.source.dataset
        return type(self.spec.data if dataset is None else dataset).__name__

    def _probe(self) -> tuple[list[Survey], Verdict]:
        """Load a few items twice. A worker does it if the loader has any, as the dataset may not be safe to fork."""
        reader = self.spec.source.probe(self.config)
        pool = WorkerPool()
        own = None
        spec = replace(self.spec, workers=min(self.spec.workers, 1))
        try:
            if reader is not None:
                (result,) = pool.acquire(spec, self.config).run(iter([Task(reader=reader)]))
                own = result.surveys
        finally:
            pool.close()
        everyone = self._from_all(own or None)
        # A record that fails to load is reported when the epoch reaches it.
        if not everyone or not all(each[0].count for each in everyone):
            return [], Verdict.UNKNOWN
        surveys, repeats = ([each[turn] for each in everyone] for turn in range(2))
        return surveys, judge(surveys, repeats, strict=self._strict and not self.spec.source.hides_records)

    def _from_all(self, own: T | None) -> list[T]:
        """Every rank's value, or nothing if any rank has none."""
        values = [each for each in self.control.exchange(own) if each is not None]
        return values if len(values) == self.control.ranks else []

    def _error(self, surveys: list[Survey]) -> EpochwiseError:
        odd_ones = [rank for rank, each in enumerate(surveys) if differing([surveys[0], each])]
        return order_differs(self.control, odd_ones or [1], f"(in the items of {self._name})")

    def _doubt(self) -> None:
        warn(
            f"It cannot be seen whether {self._name} gives every rank the same items. If it splits itself by rank or "
            "shuffles without a seed, each epoch loses records: pass presharded=True, or seed it. If not, let its "
            "items hold an id, or pass key= to say what identifies one."
        )
