"""Settings, start-up and drain: the only place that wires the packages together."""
