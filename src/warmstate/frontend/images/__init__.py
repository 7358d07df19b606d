"""These modules find the image files in a request, and decode them into pixels."""
