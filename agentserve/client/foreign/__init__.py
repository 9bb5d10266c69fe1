"""Calls agents that speak another protocol."""
