"""Checkpoints for engines and plain loops alike: their parts, their files, and the signals that ask for one."""
