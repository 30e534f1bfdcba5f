"""The hooks that let `ResumeHandler` act before and after all handlers of an event. This base class does nothing."""

from typing import Any

from epochwise.engines.internals import Fire


class EngineHooks:
    def started(self, fire: Fire) -> None:
        fire()

    def epoch_started(self, fire: Fire) -> None:
        fire()

    def epoch_entered(self) -> None:
        """Called after the metrics have been reset, and before the first batch is asked for."""

    def steps_done(self) -> None:
        """Called when this rank has run all steps of the epoch, before it waits for the others."""

    def firing(self, event: Any, fire: Fire) -> None:
        """Wraps the handlers of ITERATION_COMPLETED and EPOCH_COMPLETED, which `fire` runs."""
        fire()

    def settled(self, event: Any, stop: int) -> None:
        """Called after `firing`, when the ranks have agreed on `stop`."""

    def close(self, *, failed: bool) -> None:
        """Called when the run is over."""
