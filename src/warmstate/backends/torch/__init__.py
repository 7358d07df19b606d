"""The torch backend, for CUDA and other devices. Its results are close, not bit-exact."""
