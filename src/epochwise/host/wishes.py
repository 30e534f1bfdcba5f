"""`terminate` and `terminate_epoch` as numbers that ranks can vote on. The strongest wish wins."""

from ignite.engine import Engine

from epochwise.host.feed import Feed
from epochwise.ranks.vote import Vote

END_EPOCH, SKIP_EPOCH_COMPLETED, END_RUN, SKIP_COMPLETED = 1, 2, 3, 4


def wish_of(engine: Engine) -> int:
    if engine.should_terminate:
        return SKIP_COMPLETED if engine.should_terminate == "skip_completed" else END_RUN
    if engine.should_terminate_single_epoch:
        return SKIP_EPOCH_COMPLETED if engine.should_terminate_single_epoch == "skip_epoch_completed" else END_EPOCH
    return 0


def set_wish(engine: Engine, wish: int) -> None:
    engine.should_terminate = "skip_completed" if wish == SKIP_COMPLETED else wish == END_RUN
    engine.should_terminate_single_epoch = "skip_epoch_completed" if wish == SKIP_EPOCH_COMPLETED else wish == END_EPOCH


class Wishes:
    """A rank that stopped on its own would leave the others waiting in DDP, so it asks them first."""

    def __init__(self, engine: Engine, feed: Feed) -> None:
        self._engine, self._feed = engine, feed

    def hold_back(self) -> None:
        self._feed.wish = max(self._feed.wish, wish_of(self._engine))
        set_wish(self._engine, 0)

    def agree(self, vote: Vote) -> None:
        """It waits for all ranks, so it is for the edges of an epoch."""
        if vote.ranks > 1:
            self._grant(max(vote.numbers(max(self._feed.wish, wish_of(self._engine)))))

    def agree_after_step(self, vote: Vote) -> None:
        feed, state = self._feed, self._engine.state
        if feed.open is None or feed.epoch_is_over() or state.iteration == state.max_iters:
            self.agree(vote)  # no vote on a batch follows that could carry it
        elif wish := feed.open.lockstep.agree_on_wish(feed.wish):
            self._grant(wish)

    def _grant(self, wish: int) -> None:
        self._feed.wish = 0
        set_wish(self._engine, wish)
