"""Shuffling, dealing, seeds and the saved position: pure functions, no torch."""
