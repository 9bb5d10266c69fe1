"""One module per feature: its settings, and an `install(runtime)` that wires it in.

A module imports its libraries inside `install`, so that a run pays only for what it uses.
"""
