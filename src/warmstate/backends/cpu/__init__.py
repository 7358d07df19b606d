"""The CPU backend: Numba kernels whose results do not depend on batch, chunk or thread count."""
