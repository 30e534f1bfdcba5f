"""Clears the ids in MONAI's traces. MONAI inverts a transform only if its `id()` matches, which a copy's does not."""

from monai.data import MetaTensor
from monai.utils import TraceKeys


def _is_trace(value: object) -> bool:
    return (
        isinstance(value, dict)
        and TraceKeys.ID in value
        and TraceKeys.CLASS_NAME in value
        and (TraceKeys.TRACING in value or TraceKeys.ORIG_SIZE in value)
    )


def release_traces(value: object) -> None:
    """Make the traces in a record match any copy of their transforms. A user's own "id" key is left alone."""
    if isinstance(value, MetaTensor):
        release_traces(value.applied_operations)
        release_traces(value.pending_operations)
    elif isinstance(value, dict):
        if _is_trace(value):
            value[TraceKeys.ID] = TraceKeys.NONE
        for item in value.values():
            release_traces(item)
    elif isinstance(value, list | tuple):
        for item in value:
            release_traces(item)
