"""Coverage-guided fuzzing of the parsers that we wrote. `python -m benchmarks.fuzz TARGET` runs one."""
