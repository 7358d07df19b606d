"""Text on both sides of the model: templates, message boundaries, grammars and reply parsing."""
