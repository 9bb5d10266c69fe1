"""Each module has a `measure(bench)` that yields the rows of the table."""
