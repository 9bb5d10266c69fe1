"""Reads and checks anyone's discovery documents. Nothing here does I/O."""
