"""Runs step plans: restore, forward, sample. Only this side touches tensors."""
