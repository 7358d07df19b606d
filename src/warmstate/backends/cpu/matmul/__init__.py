"""These modules multiply activations by packed weights."""
