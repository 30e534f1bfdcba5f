"""A switch for each shortcut, so that tests can compare its result with that of the slow way.

`EPOCHWISE_SHORTCUTS_OFF` holds "all", or names with commas between them. As a variable of the environment, it reaches
workers under any start method.
"""

import os

VARIABLE = "EPOCHWISE_SHORTCUTS_OFF"
NAMES = (
    "batch_buffers",
    "hits_first",
    "huge_pages",
    "label_index",
    "local_sockets",
    "narrow_labels",
    "plan",
)


def is_on(name: str) -> bool:
    assert name in NAMES, name
    off = os.environ.get(VARIABLE)
    return not off or {"all", name}.isdisjoint(off.split(","))
