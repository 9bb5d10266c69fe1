"""Calls the agents in a catalogue on behalf of its callers."""
