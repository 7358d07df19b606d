"""This package defines the Ops protocol that models are written against, and the backends behind it."""
