"""These modules split generated tokens into text, reasoning and tool calls."""
