"""Other agent protocols on the same dispatcher. Like a transport, a bridge only translates."""
