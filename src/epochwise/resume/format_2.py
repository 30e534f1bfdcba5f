"""Reads checkpoints of format 2, which numbered only those handlers whose code had the name `run` in it."""

import re
from collections.abc import Mapping

from epochwise.engines.internals import owner_of
from epochwise.resume.validation import Candidate, labelled, surely_validates
from epochwise.utils.code import mentions


def label_today(old_label: str, candidates: Mapping[str, Candidate]) -> str:
    """Today's label for the handler that format 2 called `old_label`, before which the checkpoint was saved."""
    handlers = [each.handler for each in candidates.values()]
    numbered = [each for each in handlers if surely_validates(each) or mentions(owner_of(each), re.compile("^run$"))]
    meant = labelled(numbered).get(old_label)
    return next((label for label, each in candidates.items() if each.handler is meant), old_label)
