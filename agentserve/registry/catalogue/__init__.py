"""The agents that a registry knows, and how it learns of them."""
