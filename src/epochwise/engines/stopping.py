"""`terminate` and `terminate_epoch` as requests that ranks can agree on."""

from ignite.engine import Engine

from epochwise.order.steps import StopRequest


def stop_of(engine: Engine) -> int:
    if engine.should_terminate:
        return StopRequest.SKIP_COMPLETED if engine.should_terminate == "skip_completed" else StopRequest.END_RUN
    if engine.should_terminate_single_epoch == "skip_epoch_completed":
        return StopRequest.SKIP_EPOCH_COMPLETED
    return StopRequest.END_EPOCH if engine.should_terminate_single_epoch else 0


def set_stop(engine: Engine, stop: int) -> None:
    stop &= StopRequest.OF_ENGINE
    engine.should_terminate = "skip_completed" if stop & StopRequest.SKIP_COMPLETED else stop >= StopRequest.END_RUN
    ends_epoch = "skip_epoch_completed" if stop & StopRequest.SKIP_EPOCH_COMPLETED else bool(stop)
    engine.should_terminate_single_epoch = not engine.should_terminate and ends_epoch
