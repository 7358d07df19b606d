"""This backend runs llama.cpp's kernels under our scheduler and cache."""
