"""The HTTP APIs' requests and responses."""
