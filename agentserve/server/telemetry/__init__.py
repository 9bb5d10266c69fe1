"""Metrics, spans and logs, all taken at the dispatcher so that every transport has them."""
