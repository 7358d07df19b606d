"""Guesses at a reply's next tokens, and how many of them are worth running. No tensors."""
