"""These modules decide where checkpoints go and which entries are evicted."""
