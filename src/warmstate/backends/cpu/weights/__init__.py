"""These modules pack weights into the formats that the kernels read, and keep them in the build cache."""
