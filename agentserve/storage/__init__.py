"""One contract for all that is stored, and a store for each backend."""
