"""Runs an unedited MONAI bundle with the handlers and the shared cache."""
