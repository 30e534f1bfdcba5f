"""Effects on a running step, which make the ranks compute what one process would."""
