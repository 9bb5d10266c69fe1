"""Webhooks: a task's events, posted in order to a URL that its caller named."""
