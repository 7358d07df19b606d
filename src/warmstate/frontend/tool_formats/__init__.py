"""The ways in which models write tool calls: for each, how to read one, and its grammar."""
