"""Schedules, declared in code or made by callers. Each firing submits one task."""
