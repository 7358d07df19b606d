"""The frontend turns requests into tokens, and tokens into replies."""
