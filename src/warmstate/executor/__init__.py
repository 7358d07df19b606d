"""The executor runs step plans on a model. It is the only part of the core that touches tensors."""
