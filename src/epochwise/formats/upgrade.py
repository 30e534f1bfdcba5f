"""The one way from whatever a release has stored to the newest format."""

from collections.abc import Mapping
from typing import Any

from epochwise.formats.position import upgrade_position


def upgrade(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A position or the content of a resume file, in the newest format. The argument is not changed."""
    return dict(stored) if "parts" in stored else upgrade_position(stored)
