"""This package serves the protocols over HTTP, with a web page, a log and metrics."""
