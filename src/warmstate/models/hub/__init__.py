"""These modules find a model by name, on disk or on the Hugging Face hub."""
