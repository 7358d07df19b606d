"""This package holds the layers that families are made of."""
