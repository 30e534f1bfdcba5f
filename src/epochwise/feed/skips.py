"""Logs the records that failed to load, and enforces `max_skipped`."""

import logging

from epochwise.utils.messages import EpochwiseError


def require_few(skipped: list[str], most: int, epoch: int) -> None:
    if len(skipped) > most:
        listed = "".join(f"\n  {each}" for each in skipped)
        raise EpochwiseError(
            f"max_skipped={most} records may fail to load in an epoch, but {len(skipped)} have in epoch {epoch}. Mend "
            f"or remove them, or raise max_skipped. check(..., load=True) lists all bad records.{listed}"
        )


def log_skipped(logger: logging.Logger, skipped: list[str]) -> None:
    for each in skipped:
        logger.warning(f"epochwise: skipped {each}")
