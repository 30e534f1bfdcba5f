"""Which optimizers a step uses."""

import contextlib
import threading
from collections.abc import Iterator

from torch.optim.optimizer import register_optimizer_step_pre_hook


@contextlib.contextmanager
def optimizer_steps() -> Iterator[set[int]]:
    """The ids of the optimizers that begin a step in this thread."""
    stepped: set[int] = set()
    thread = threading.get_ident()
    with register_optimizer_step_pre_hook(
        lambda each, *_: stepped.add(id(each)) if threading.get_ident() == thread else None
    ):
        yield stepped
