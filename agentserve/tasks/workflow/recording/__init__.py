"""Writes a step's result or exception without pickle, and reads it back."""
