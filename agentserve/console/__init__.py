"""The web console: static files that call the server as any other client does."""
