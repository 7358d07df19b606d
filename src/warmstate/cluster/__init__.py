"""Several replicas behind one API. Only `routing` loads without Ray."""
