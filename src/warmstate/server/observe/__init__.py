"""These modules report what the server does, in its log, metrics and status routes."""
