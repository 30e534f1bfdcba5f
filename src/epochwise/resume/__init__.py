"""Saving all that a job needs, and going on from it."""
