"""Images as plain data: from a file to pixels, and their place among a prompt's tokens."""
