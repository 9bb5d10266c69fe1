"""From a URI to the endpoints that serve it."""
