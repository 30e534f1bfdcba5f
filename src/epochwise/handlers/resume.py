"""`ResumeHandler`."""

import os
from collections.abc import Mapping, Sequence

from ignite.engine import Engine
from ignite.handlers import EpochOutputStore, FastaiLRFinder

from epochwise.engines.adapter import Adapter, adapter_of
from epochwise.engines.internals import all_handlers
from epochwise.engines.inventory import SAVERS
from epochwise.engines.resume import EngineSaver
from epochwise.saving.policy import checked_arguments, checked_names
from epochwise.utils.messages import EpochwiseError


class ResumeHandler:
    """Saves checkpoints of the whole job, and continues from the latest one when the job starts again.

    Attach it on every rank, beside a `PipelineHandler`. It saves after each epoch, before each epoch's last step, and
    on SIGTERM or Ctrl-C.

    Args:
        directory: The folder for the checkpoints. Rank 0 writes to it, and every rank must be able to read it.
        every: Also save after every so many steps. An evaluator saves after every so many cases of each rank.
        parts: More state to save, by name: anything with `state_dict` and `load_state_dict`, a tensor, a random
            generator, or a dict or list, which is filled in place. A plain Ignite engine names its networks and
            optimizers here. A value of `None` leaves out the part that the handler has found under that name,
            and `{"state.name": None}` leaves out a value on the engine's state.
        fresh: Names of parts, such as `["optimizer", "scheduler"]`. If the script builds any of them with other
            settings than were saved, they all start afresh. Without this, other settings are an error.

    Example:
        handlers = [epochwise.PipelineHandler(), epochwise.ResumeHandler("checkpoints", every=500)]
        SupervisedTrainer(device, 2, loader, network, optimizer, loss, train_handlers=handlers).run()
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        every: int | None = None,
        parts: Mapping[str, object] | None = None,
        fresh: Sequence[str] = (),
    ) -> None:
        self._folder, self._parts = checked_arguments(directory, every, parts, also=(*SAVERS, EpochOutputStore))
        self._every = every
        self._fresh = checked_names(fresh)
        self._config: Mapping[str, object] = {}  # what a bundle has built, by id

    def attach(self, engine: Engine) -> None:
        """Attach this handler. Its order among the engine's other handlers does not matter.

        Args:
            engine: The trainer, or an evaluator that runs inference.
        """
        adapter = adapter_of(engine)
        if adapter.make_saver not in (None, self._begin):
            raise ValueError("An engine takes one ResumeHandler, and this one has it already.")
        adapter.make_saver = self._begin

    def _begin(self, engine: Engine, adapter: Adapter) -> EngineSaver | None:
        if any(isinstance(each, FastaiLRFinder) for each in all_handlers(engine)):
            return None  # A search for the learning rate is no part of the job, so it neither loads nor saves.
        if not adapter.feed.options.seeds_order:
            raise EpochwiseError("ResumeHandler needs a PipelineHandler on the same engine, to keep the data's order.")
        return EngineSaver(engine, adapter, self._folder, self._every, self._parts, self._fresh, self._config)
