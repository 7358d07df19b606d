"""Triton kernels whose results for a row do not depend on the rest of its batch."""
