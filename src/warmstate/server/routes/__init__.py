"""These modules answer the routes that `server/app.py` lists."""
