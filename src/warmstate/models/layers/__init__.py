"""The residual blocks that families are made of."""
