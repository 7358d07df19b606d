"""This package holds all that differs between Linux, macOS and Windows. No other asks which one it is."""
