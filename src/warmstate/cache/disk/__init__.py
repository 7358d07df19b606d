"""The disk tier keeps prefixes in a folder, across evictions and restarts."""
