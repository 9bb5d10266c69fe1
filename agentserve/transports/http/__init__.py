"""The HTTP binding: an ASGI application, and the listener that serves it."""
