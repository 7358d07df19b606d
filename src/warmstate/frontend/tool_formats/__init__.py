"""A tool format is one way in which models write tool calls. Each has a writer, a reader and a grammar."""
