"""`prepare` and all else that serves a plain loop, which has no engine."""
