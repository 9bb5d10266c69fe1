"""The store for one machine: a SQLite file that its worker processes share."""
