"""Bounded runs on loopback that try to wear the server down. `python -m benchmarks.steadiness` runs them."""
