"""A replay runs a trace through the real scheduler and cache, with no model."""
