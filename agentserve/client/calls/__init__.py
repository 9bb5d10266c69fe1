"""One call from start to end, on any connector: its request, credentials, retries and results."""
