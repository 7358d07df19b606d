"""The step loop and the Python API."""
