"""Admits a call, runs it and records how it ended."""
