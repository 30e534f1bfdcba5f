"""What `ResumeHandler` does: it finds an engine's state, chooses when to save it, and restores it."""
