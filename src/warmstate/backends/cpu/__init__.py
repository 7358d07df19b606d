"""The CPU backend's Numba kernels give results that do not depend on batch, chunk or thread count."""
