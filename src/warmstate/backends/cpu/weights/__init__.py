"""Weights as the kernels read them: their formats, and how they are packed and kept."""
