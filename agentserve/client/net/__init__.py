"""The network, behind the address guard."""
