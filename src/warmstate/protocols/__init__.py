"""Each wire protocol has one module here, which reads its requests and writes its responses."""
