"""The disk tier. docs/disk.md describes the format."""
