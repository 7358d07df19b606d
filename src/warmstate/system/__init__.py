"""All that differs between Linux, macOS and Windows. Nothing outside this package asks which one it is."""
