"""Brings queued tasks to workers, and runs their attempts."""
