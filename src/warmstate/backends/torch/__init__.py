"""The torch backend runs on CUDA and other devices. Its results are close, not bit-exact."""
