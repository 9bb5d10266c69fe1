"""The store that replicas share, in Redis."""
