"""HTTP: a small adapter for each protocol, over one internal request."""
