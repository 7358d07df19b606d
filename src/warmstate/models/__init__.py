"""This package holds the model families, each written once against Ops, and reads their files."""
