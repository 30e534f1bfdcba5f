"""The way in for a loop with no engine."""
