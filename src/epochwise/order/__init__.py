"""Shuffling, dealing, seeds and the saved position: pure Python, no torch."""
