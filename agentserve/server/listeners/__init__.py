"""One module for each way in, with an `install(runtime)` that wires it in."""
