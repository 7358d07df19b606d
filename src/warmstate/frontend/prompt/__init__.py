"""These modules turn a conversation into the tokens of a prompt."""
