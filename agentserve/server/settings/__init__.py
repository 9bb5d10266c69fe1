"""Every setting, by topic. Nothing here wires anything in."""
