"""The passes and the position of one job. It knows no engine."""
