"""This package holds the kernels of every op but the matrix product."""
