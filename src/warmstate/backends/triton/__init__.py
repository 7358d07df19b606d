"""The Triton backend's kernels give a row results that do not depend on the rest of its batch."""
