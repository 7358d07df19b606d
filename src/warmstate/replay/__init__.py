"""Traces through the real scheduler and cache, with no model."""
