"""A2A's bindings."""
