"""Agents and skills as users define them, compiled once at start-up."""
