"""These helpers build the models, servers and clients that the tests use."""

from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"
