"""Where a model is, and its bytes as named tensors."""
