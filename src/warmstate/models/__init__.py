"""Model families, each written once against the Ops protocol, and the files that they load from."""
