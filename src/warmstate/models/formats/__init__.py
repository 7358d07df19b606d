"""These modules read model files: their settings, their tokenizers and their tensors."""
