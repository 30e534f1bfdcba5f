"""`terminate` and `terminate_epoch` as numbers that ranks can vote on. The strongest wish wins."""

from ignite.engine import Engine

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
