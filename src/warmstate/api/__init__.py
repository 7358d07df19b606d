"""The Python API consists of `Engine`, its options and its results."""
