"""The kernels of every op but the matrix product."""
