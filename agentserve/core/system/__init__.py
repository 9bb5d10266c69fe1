"""What the server needs of its process and its event loop."""
