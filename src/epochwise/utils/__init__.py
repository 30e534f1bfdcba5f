"""Small tools that several layers need."""
