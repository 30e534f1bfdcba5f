"""The passes, epochs and position of one job. Nothing here depends on an engine."""
