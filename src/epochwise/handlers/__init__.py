"""The public handlers. They check their options and hand them to the engine's adapter."""
