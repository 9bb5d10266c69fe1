"""Authenticators, keys and TLS."""
