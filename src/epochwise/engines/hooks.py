"""What `ResumeHandler` is offered: places before and after all handlers of an event. This one uses none of them."""

from typing import Any

from epochwise.engines.internals import Fire


class EngineHooks:
    def started(self, fire: Fire) -> None:
        fire()

    def epoch_started(self, fire: Fire) -> None:
        fire()

    def epoch_entered(self) -> None:
        """Metrics have been reset, and the first batch has not been asked for."""

    def steps_done(self) -> None:
        """This rank has run all steps of the epoch, and is about to wait for the others."""

    def firing(self, event: Any, fire: Fire) -> None:
        """Around the handlers of ITERATION_COMPLETED and EPOCH_COMPLETED."""
        fire()

    def settled(self, event: Any, stop: int) -> None:
        """All those handlers have run, and the ranks have agreed on `stop`."""

    def close(self, *, failed: bool) -> None:
        """The run is over."""
