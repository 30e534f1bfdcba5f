"""Checkpoints that know no engine: their parts, their files, and the signals that ask for one."""
