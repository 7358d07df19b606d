"""These modules turn schemas into grammars, and hold a reply to them."""
