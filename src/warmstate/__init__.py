"""warmstate: serving hybrid language models with an exact prefix cache."""
