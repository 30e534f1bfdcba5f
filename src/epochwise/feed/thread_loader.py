"""`ThreadLoader`: a `DataLoader` whose workers are threads."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from monai.data import list_data_collate

from epochwise.feed.opener import Opener
from epochwise.order.position import PassPosition
from epochwise.sources.protocol import PassConfig
from epochwise.sources.spec import ThreadedLoader
from epochwise.sources.stream import epoch_set_on, warn_if_undealt
from epochwise.utils.messages import brief, require_count, require_switch


class ThreadLoader(ThreadedLoader):
    """A `DataLoader` whose workers are threads, which start at once and share the process's memory.

    It works with or without `PipelineHandler`. The batches do not depend on the number of threads, because each thread
    has its own copy of the transforms, and each record its own seed. If a transform draws from a global generator,
    which all threads share, they take turns. An error is raised in the caller, and no thread outlives the loop.

    Args:
        dataset: As for `DataLoader`.
        batch_size: As for `DataLoader`.
        shuffle: As for `DataLoader`.
        num_workers: The number of threads.
        sampler: As for `DataLoader`.
        batch_sampler: As for `DataLoader`.
        collate_fn: As for `DataLoader`. `None` means MONAI's `list_data_collate`.
        drop_last: As for `DataLoader`.
        pin_memory: As for `DataLoader`.
        generator: As for `DataLoader`.
        prefetch_factor: The most batches that each thread loads ahead.
        persistent_workers: It has no effect, as threads start at once.

    Example:
        batches = list(epochwise.ThreadLoader(Dataset(files, transforms), batch_size=2, num_workers=4))
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool = False,
        num_workers: int = 1,
        *,
        sampler: Any = None,
        batch_sampler: Any = None,
        collate_fn: Callable[..., object] | None = None,
        drop_last: bool = False,
        pin_memory: bool = False,
        generator: torch.Generator | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
    ) -> None:
        require_switch("shuffle", shuffle)
        require_switch("drop_last", drop_last)
        require_switch("pin_memory", pin_memory)
        require_switch("persistent_workers", persistent_workers)
        require_count("batch_size", batch_size, 1, optional=True)
        require_count("num_workers", num_workers, 0)
        require_count("prefetch_factor", prefetch_factor, 0, optional=True)
        if collate_fn is not None and not callable(collate_fn):
            raise TypeError(f"collate_fn must be a function or None, got {brief(collate_fn)}.")
        if generator is not None and not isinstance(generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator or None, got {brief(generator)}.")
        for name, value in (("sampler", sampler), ("batch_sampler", batch_sampler)):
            is_iterable = hasattr(value, "__iter__") or hasattr(value, "__getitem__")
            if value is not None and (isinstance(value, str) or not is_iterable):
                raise TypeError(f"{name} must be an iterable or None, got {brief(value)}.")
        if collate_fn is None and (batch_size is not None or batch_sampler is not None):
            collate_fn = list_data_collate
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            generator=generator,
            prefetch_factor=prefetch_factor,
        )
        self._passes = 0
        self._opener = Opener()

    def check_worker_number_rationality(self) -> None:
        """Turn off `DataLoader`'s warning about more workers than cores, as threads mostly wait for a disk."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._passes += 1
        warn_if_undealt(self.dataset)
        told = epoch_set_on(self.dataset)
        seed = torch.initial_seed() if self.generator is None else self.generator.initial_seed()
        config = PassConfig(PassPosition(self._passes if told is None else told)).with_seeds(seed)
        config = replace(config, order=replace(config.order, sets_epoch=False))
        spec = self._opener.spec(self, config)
        yield from (batch.data for batch in self._opener.read(spec, config) if batch.loaded)
