"""These modules accept connections, check access and receive request bodies."""
