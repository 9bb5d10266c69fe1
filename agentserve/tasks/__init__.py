"""Durable calls: the record, and the stores that keep it."""
