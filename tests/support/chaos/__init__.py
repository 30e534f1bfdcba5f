"""A seeded differential campaign. CONTRIBUTING.md describes it, and `trial.py` is the place to start reading."""
