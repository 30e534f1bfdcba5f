"""The public handlers. They check their options and hand them to the driver of the engine."""
