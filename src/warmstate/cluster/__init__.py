"""A cluster puts several replicas behind one API. `routing`, `placement` and `local_ray` load without Ray."""
