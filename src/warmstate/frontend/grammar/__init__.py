"""These modules turn schemas into grammars, and constrain a reply to them."""
