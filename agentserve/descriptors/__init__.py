"""The published documents, each built from the compiled agents."""
